"""Low-rank adapters, and layers of reduced rank."""
