"""What a layer and a call are, apart from how they run."""
