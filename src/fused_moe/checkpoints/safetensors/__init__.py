"""Models in safetensors files."""
