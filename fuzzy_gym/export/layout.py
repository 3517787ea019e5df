"""The choices that shape one policy's C, and the names in it: all that the templates are told."""

from functools import cached_property
from typing import Any

import numpy as np

from fuzzy_gym.compression.readable import description, linear_terms, rule_lines, rule_table
from fuzzy_gym.export import syntax
from fuzzy_gym.export.rounding import term_sizes
from fuzzy_gym.runtime.heads import Choice
from fuzzy_gym.runtime.partitions import Memberships
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import FEATURE_LIMIT, NO_BOUND, Space

# Larger observations are read in place and more scores are computed a block at a time, so that
# the stack stays small whatever the policy's size.
MAX_COPIED_FEATURES = 32
MAX_BLOCK = 24
MAX_UNROLLED_BYTES = 4096  # beyond this, unrolled code outgrows a microcontroller's flash
MAX_WRITTEN_GAINS = 128  # a linear policy with more keeps them in an array
_MAX_COMMENT_ROWS, _MAX_COMMENT_WIDTH = 60, 116


class Layout:
    def __init__(self, policy: Policy, name: str) -> None:
        self.policy, self.name = policy, name
        self.constants = {
            key: syntax.Constant(name, key, numbers, policy.is_integer and key != "action_levels")
            for key, numbers in self._arrays().items()
        }

    @cached_property
    def context(self) -> dict[str, Any]:
        """Each constant is there under its own name too."""
        policy, program = self.policy, self.policy.program
        head, partition = program.head if program else policy.head, policy.partition
        gains = linear_terms(policy)
        if gains is not None and gains[:, 1:].size > MAX_WRITTEN_GAINS:
            gains = None
        plain = not (policy.memory or policy.is_network or "inputs" in self.constants)
        terms = policy.core.observation_space.names()[policy.observation_space.size :]
        arrays = [
            array for constant in self.constants.values() for array in constant.arrays.values()
        ]
        return self.constants | {
            "constants": self.constants,
            "largest_array": max((array.nbytes for array in arrays), default=0),
            "policy": policy,
            "description": description(policy),
            "program": program,
            "memory": policy.memory,
            "layers": policy.layers,
            "partition": partition,
            "table": policy.table,
            "head": head,
            "signal": "int16_t" if program else "float",
            "number": "int32_t" if program else "float",
            "verb": "step" if policy.memory else "act",
            "observation_space": policy.observation_space,
            "input_ids": _identifiers(policy.observation_space),
            "action_ids": _identifiers(head.space),
            "term_names": terms,
            "term_ids": syntax.identifiers(terms),
            "gains": gains,
            "rules": self._rules(),
            "no_bound": NO_BOUND,
            "may_overflow": self._may_overflow(),
            "clamps": "low" in self.constants,
            "copies": bool(program) or not plain or partition.n_features <= MAX_COPIED_FEATURES,
            "unrolls": isinstance(partition, Memberships)
            and not program
            and policy.nbytes <= MAX_UNROLLED_BYTES,
            "block": MAX_BLOCK
            * (isinstance(head, Choice) and head.n_outputs > MAX_BLOCK and gains is None),
        }

    def _arrays(self) -> dict[str, Any]:
        """With the empty ones of a table, which its code reads in branches that are never taken."""
        policy = self.policy
        if policy.program:
            every = policy.program.constants()
            return {key: own for key, own in every.items() if own.nbytes or "shifts" not in key}
        return {
            key: own for part in policy.components.values() for key, own in part.constants().items()
        }

    def _rules(self) -> list[str]:
        table = rule_table(self.policy) if self.policy.partition.blends else None
        lines = rule_lines(table) if table else []
        fits = 0 < len(lines) <= _MAX_COMMENT_ROWS and len(lines[0]) <= _MAX_COMMENT_WIDTH
        return [*lines, table["legend"]] if table and fits else []

    def _may_overflow(self) -> bool:
        """Whether an unbounded action could pass float32's range, at the largest inputs."""
        core = self.policy.core
        if core.head.chooses or core.is_integer:
            return False
        largest = np.full((1, core.observation_space.size), FEATURE_LIMIT)
        return bool(term_sizes(core, largest).max() > NO_BOUND)


def _identifiers(space: Space) -> list[str]:
    """Words for the values of a space; their positions, where they have no names."""
    if space.labels or space.keys:
        return syntax.identifiers(space.names(""))
    return [str(position) for position in range(space.size)]
