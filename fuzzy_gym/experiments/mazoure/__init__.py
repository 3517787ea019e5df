"""Mazoure et al. (2020), Provably Efficient Reconstruction of Policy Networks."""
