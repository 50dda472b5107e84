"""The layer as a module, and what makes or changes one."""
