"""Policies computed in integers, with the same bits here as in the exported C.

Integers are held in float64, whose matrix products are fast. No value comes near 2**53, so every
operation is exact.
"""
