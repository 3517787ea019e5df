"""Converting a float policy into one that is computed in integers."""
