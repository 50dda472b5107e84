"""The backward pass, and what keeps experts evenly loaded in training."""
