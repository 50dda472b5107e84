"""From an op to a launch."""
