"""Policies computed in integers, with the same bits here as in the exported C.

Whole numbers are held in float64, whose matrix products are fast. No value nears 2**53, so every
operation is exact.
"""
