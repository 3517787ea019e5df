"""The four agents of Malle (2021): one learner, with different ways to read and write its table."""

from fuzzy_gym.agents.thesis.algorithms import CDRL, FCDRL, GFCDRL, FastFCDRL
from fuzzy_gym.agents.thesis.learner import ThesisAgent

__all__ = ["CDRL", "FCDRL", "GFCDRL", "FastFCDRL", "ThesisAgent"]
