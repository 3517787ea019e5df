"""Rebuilding environments and playing seeded episodes in them."""
