"""The host side of the backward kernel."""
