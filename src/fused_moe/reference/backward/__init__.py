"""The layer's gradients in plain torch."""
