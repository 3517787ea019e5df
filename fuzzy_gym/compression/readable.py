"""A policy as text that a person can read, in the task's own units."""

from typing import Any

import numpy as np

from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.layers import Layers
from fuzzy_gym.runtime.memory import Change, Integral, Memory
from fuzzy_gym.runtime.partitions import Memberships
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.terminal import printable

Table = dict[str, Any]


def description(policy: Policy) -> str:
    """The kind of policy in a few words, such as "4 fuzzy rules, in integers"."""
    partition = policy.partition
    if policy.layers and policy.is_network:
        widths = " and ".join(map(str, policy.layers.widths[1:]))
        kind = f"a network of {widths} units" + " with a bypass" * policy.layers.bypass
    elif linear_terms(policy) is not None:
        kind = _controller(policy) or "a linear policy"
    elif policy.table.terms is not None:
        kind = f"{partition.n_cells:,} fuzzy rules"
    else:
        kind = f"a table of {partition.n_cells:,} {partition.adjective} cells"
    return kind + ", with memory" * bool(policy.memory) + ", in integers" * policy.is_integer


def linear_terms(policy: Policy) -> np.ndarray | None:
    """For a linear policy, (outputs, a constant and a gain for each of its `positions`)."""
    terms = policy.table.terms
    if terms is None or policy.is_network or policy.partition.blends:
        return None
    return policy.head.in_action_units(terms[0])


def rules_text(policy: Policy) -> str:
    """Every number of a linear policy, of rules or of a network, and how they make an action."""
    table = rule_table(policy)
    require(table, "only linear policies, rules and networks have rules to print, not a table")
    assert table is not None
    tables = (
        _layer_tables(policy, policy.layers) if policy.layers and policy.is_network else [table]
    )
    blocks = ["\n".join(rule_lines(part)) for part in tables]
    if _controller(policy):
        blocks.insert(0, "\n".join(map(printable, _equations(policy))))
    return "\n\n".join(blocks) + "\n" + printable(table["legend"])


def rule_table(policy: Policy) -> Table | None:
    """The policy's numbers as `columns`, `rows` of text and a `legend`.

    For a network the rows list its layers. A lookup table gives None.
    """
    partition, head, terms = policy.partition, policy.head, policy.table.terms
    if terms is None:
        return None
    columns, outputs = ["", "constant", *_input_names(policy)], head.output_names()
    if policy.layers and policy.is_network:
        columns, rows = ["", "units", "reads", "weights"], _layer_rows(policy, policy.layers)
        legend = (
            "A unit or an output is its constant plus each weight times what it reads. A unit is "
            "0 where that is negative."
        )
    elif (gains := linear_terms(policy)) is not None:
        rows = [[name, *map(decimal, row)] for name, row in zip(outputs, gains, strict=True)]
        legend = "Each output is its constant plus each slope times its feature."
    elif isinstance(partition, Memberships):
        rows = [["distance weight", "", *_format_row(partition.scale.values)]]
        rules = zip(partition.centers.values, head.in_action_units(terms), strict=True)
        for rule, (center, rule_terms) in enumerate(rules, 1):
            rows.append([f"rule {rule}: centre", "", *_format_row(center)])
            rows += [
                [f"  {name}", *_format_row(row)]
                for name, row in zip(outputs, rule_terms, strict=True)
            ]
        legend = (
            "A rule's output is its constant plus each slope times (feature - centre). Rules are "
            f"averaged with weights distance^-{2 / (partition.m - 1):g}, the distance being the "
            "length of distance weight * (feature - centre)."
        )
    else:
        return None
    sentences = [
        legend,
        head.legend,
        *(_memory_legend(policy, policy.memory) if policy.memory else []),
    ]
    return {"columns": columns, "rows": rows, "legend": " ".join(filter(None, sentences))}


def rule_lines(table: Table) -> list[str]:
    """The table as lines of text, with its columns aligned."""
    rows = [list(map(printable, row)) for row in (table["columns"], *table["rows"])]
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)])
        for label, *cells in rows
    ]


def decimal(value: Any) -> str:
    """The shortest digits that read back as the same float32: a gain as it is written in C."""
    single = np.float32(value) + np.float32(0)
    if single == 0 or 1e-4 <= abs(single) < 1e7:
        return np.format_float_positional(single, trim="-")
    return np.format_float_scientific(single, trim="-")


def _input_names(policy: Policy) -> list[str]:
    names = policy.core.observation_space.names()
    return [names[position] for position in policy.positions]


def _layer_rows(policy: Policy, layers: Layers) -> list[list[str]]:
    features = f"{layers.widths[0]} features"
    sources = [features, *(f"layer {number}" for number in range(1, len(layers.widths)))]
    rows = [
        [name, str(weights.shape[0]), source, weights.format]
        for name, source, weights in zip(sources[1:], sources, layers.weights, strict=False)
    ]
    last = sources[-1] + f" and the {features}" * layers.bypass
    return [*rows, ["outputs", str(policy.head.n_outputs), last, policy.tunable()["slopes"].format]]


def _layer_tables(policy: Policy, layers: Layers) -> list[Table]:
    def table(rows: list[str], columns: list[str], terms: np.ndarray) -> Table:
        cells = [[name, *_format_row(row)] for name, row in zip(rows, terms, strict=True)]
        return {"columns": ["", "constant", *columns], "rows": cells}

    tables, inputs = [], _input_names(policy)
    for number, (weights, biases) in enumerate(zip(layers.weights, layers.biases, strict=True), 1):
        units = [f"unit {number}.{unit + 1}" for unit in range(weights.shape[0])]
        tables.append(table(units, inputs, np.column_stack([biases.values, weights.values])))
        inputs = units
    assert policy.table.terms is not None
    last = policy.head.in_action_units(policy.table.terms[0])
    inputs += _input_names(policy) * layers.bypass
    return [*tables, table(policy.head.output_names(), inputs, last)]


def _controller(policy: Policy) -> str | None:
    """The classical name of a linear policy that remembers integrals and changes alone."""
    if not policy.memory or policy.head.chooses or linear_terms(policy) is None:
        return None
    kinds = frozenset(type(term) for term in policy.memory.terms)
    names = {(Integral,): "PI", (Change,): "PD", (Integral, Change): "PID"}
    return next(
        (f"a {name} controller" for types, name in names.items() if kinds == set(types)), None
    )


def _equations(policy: Policy) -> list[str]:
    gains, lines = linear_terms(policy), [f"This is {_controller(policy)}, with gains per step:"]
    assert gains is not None
    for output, (constant, *slopes) in zip(policy.head.output_names(), gains, strict=True):
        named = zip(slopes, _input_names(policy), strict=True)
        terms = [(gain, f" * {name}") for gain, name in named if gain] + [(constant, "")]
        parts = [f"{'-' if gain < 0 else '+'} {decimal(abs(gain))}{name}" for gain, name in terms]
        right = " ".join(parts if constant or len(parts) == 1 else parts[:-1])
        lines.append(f"{output} = {right[0].strip('+')}{right[2:]}")
    return lines


def _memory_legend(policy: Policy, memory: Memory) -> list[str]:
    names, sentences = policy.observation_space.names(), []
    for term, (limit, leak, setpoint) in zip(memory.integrals, memory.rates.T, strict=True):
        gained = " - ".join(names[feature] for feature in term.features)
        gained += f" {'-' if setpoint > 0 else '+'} {abs(setpoint):.5g}" * bool(setpoint)
        lost = f"loses {leak:.5g} of itself, " * bool(leak)
        sentences.append(
            f"Each step the {term.name(names, policy.head)} {lost}gains {gained}, and is held "
            f"within +-{limit:.5g}."
        )
    if memory.depths("feature"):
        sentences.append("Before an episode's first step, features had their first values.")
    if memory.depths("action"):
        sentences.append("Earlier actions start at 0.")
    return sentences


def _format_row(values: np.ndarray) -> list[str]:
    return [f"{value + 0.0:.5g}" for value in values]
