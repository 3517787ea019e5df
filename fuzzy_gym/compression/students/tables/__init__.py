"""Tables after Mazoure et al. (2020): bin, prune, and project onto a basis."""
