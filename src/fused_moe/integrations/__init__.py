"""Runs the MoE layers of other libraries: transformers, vLLM and SGLang."""
