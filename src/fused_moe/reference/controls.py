"""These have moved to `routing`."""

from fused_moe.reference.routing import Room, identity_weights, prune, room_for, weighed  # noqa: F401
