"""The user's environment, and seeded episodes in it that are shown to be the user's."""
