"""The user's environment: how it is described, saved, copied, wrapped and looked into."""
