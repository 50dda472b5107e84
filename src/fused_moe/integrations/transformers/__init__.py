"""Runs the MoE blocks of transformers models."""
