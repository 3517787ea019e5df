"""The papers' experiments (`fuzzy-gym reproduce`) and `fuzzy-gym benchmark`."""
