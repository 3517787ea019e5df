"""The teacher behind any `Graph`: ONNX, TorchScript, `torch.export` or a live module."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import logit

from fuzzy_gym.compression.teachers.base import Memory, Teacher, advance
from fuzzy_gym.compression.teachers.dataflow import CONTROL, RANDOM, Dataflow
from fuzzy_gym.compression.teachers.found import Setting
from fuzzy_gym.compression.teachers.graphs import Graph, Port, Repeating
from fuzzy_gym.compression.teachers.normalization import Normalizer, find_normalizer
from fuzzy_gym.compression.teachers.outputs import choose_output
from fuzzy_gym.compression.teachers.probing import features_at_all_scales, play
from fuzzy_gym.compression.teachers.runner import Runner
from fuzzy_gym.compression.teachers.wiring import Wire, parts_of, wire_inputs
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.simulation.actors import ObservationBatch

OPTIONS = ("vec_normalize", "teacher_output", "action_scaling")
SCALINGS = ("none", "rescale", "tanh")
_SB3_WEIGHTS = ("latent_pi.", "mlp_extractor.", "mu.0.")
_CLEANRL_SAC = ("fc_mean.", "fc_logstd.")
_RLLIB_WEIGHTS = ("_logits._model.", "pi.net.mlp.")
_PROBES, _PROBE_STEPS = 7, 3
_TRIAL_EPISODES = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class GraphTeacher(Teacher):
    """`output` holds the action, with a `meaning` from `choose_output` and one of `SCALINGS`.

    `other_scalings` are those that its form leaves open, which `doubt` tries.
    """

    runner: Runner
    normalizer: Normalizer
    output: str
    meaning: str
    remembers: bool
    scaling: str = "none"
    other_scalings: tuple[str, ...] = ()

    @property
    def n_parameters(self) -> int:
        return self.runner.graph.n_parameters

    @property
    def has_memory(self) -> bool:
        return self.remembers

    def begin(self, seed: int) -> Memory:
        return self.runner.begin()

    def doubt(self, returns: np.ndarray) -> str | None:
        """Plays a few episodes under each of `other_scalings`."""
        ours = play(self, range(_TRIAL_EPISODES)) if self.other_scalings else None
        for scaling in self.other_scalings:
            gains = play(replace(self, scaling=scaling), range(_TRIAL_EPISODES)) - ours
            if gains.mean() > 0.05 * abs(np.mean(returns)) + gains.std() / np.sqrt(len(gains)):
                return (
                    f"The teacher returns {gains.mean():.4g} more when its output is scaled to "
                    "the action bounds in another way, so its export may have left that step out. "
                    f"Pass --action-scaling {scaling} for that, or --action-scaling "
                    f"{self.scaling} to keep it as it is read now."
                )
        return None

    def _rows(self, batch: ObservationBatch) -> np.ndarray:
        steps, space = advance(batch.memories), self.action_space
        seen = batch._replace(features=self.normalizer(batch.features, steps))
        rows = self.runner(seen, steps)[self.output]
        if self.meaning == "gaussian":
            rows = rows[:, : space.size]
        # Scores may be -inf where the graph masks them itself.
        invalid = np.isnan(rows) if self.meaning == "scores" else ~np.isfinite(rows)
        if self.meaning == "actions" and space.kind != "box":
            invalid |= (rows < space.low) | (rows > space.high)
        if invalid.any():
            row = invalid.any(axis=1).argmax()
            raise FuzzyGymError(
                f"the teacher answered {rows[row]} to the observation {batch.features[row]}, "
                "which is not in the action space"
            )
        if self.meaning in ("chances", "logits"):
            ones = rows if self.meaning == "logits" else logit(rows.clip(1e-6, 1 - 1e-6))
            return np.stack([np.zeros_like(ones), ones], axis=-1).reshape(len(ones), -1)
        if space.kind != "box":
            return rows if self.meaning == "scores" else self._one_hot(rows)
        if self.scaling == "none":
            return rows
        unit = np.tanh(rows) if self.scaling == "tanh" else rows
        return space.low + 0.5 * (unit + 1) * (space.high - space.low)


def build(graph: Graph, setting: Setting, file: Path | None = None, **fields: Any) -> GraphTeacher:
    """Wire the graph up, and run it in batches if that gives what single rows give."""
    normalizer = find_normalizer(setting, file=file) or Normalizer(setting.observations)
    graph = _single_row(graph, setting.observations.size)
    probes = normalizer(features_at_all_scales(normalizer, _PROBES * _PROBE_STEPS))
    with naming_failures(setting):
        zeros = [np.zeros(port.single, port.dtype) for port in graph.inputs]
        flow = graph.trace(zeros)
        outputs = [Port(name, values.shape) for name, values in graph.fresh().run(zeros).items()]
        read = flow.inputs([CONTROL, *(port.name for port in outputs)])
        wires = wire_inputs(graph.inputs, outputs, read, setting)
        samples, again = (_sample(Runner(graph, wires), probes) for _ in range(2))
    inside = graph.fresh() is not graph
    states = {wire.output for wire in wires}
    sampled = {name for name in samples if not np.array_equal(samples[name], again[name], True)}
    random = {name for name in samples if RANDOM in flow.sources(_upstream([name], wires, flow))}
    if inside:
        sampled |= random  # a step cannot be repeated to check it
    output, meaning = choose_output(
        samples, sampled=sampled, random=random, states=states, setting=setting
    )
    require(
        not np.isnan(samples[output]).all(),
        "the teacher answers NaN to every observation: its training diverged. Use an earlier "
        "checkpoint",
    )
    upstream = _upstream([output, CONTROL], wires, flow)
    wires = [_zeroed_if_idle(wire, upstream, samples, flow) for wire in wires]
    _require_state(graph, upstream, wires, flow, setting)
    _note_inputs(wires, flow.inputs(upstream), setting)
    may_sample = RANDOM in flow.sources(upstream) and not inside
    runner = Runner(graph, wires, rechecked=output if may_sample else None)
    feeds = runner.feeds(
        ObservationBatch((), probes, None, [runner.begin()]), np.zeros(1), slice(1)
    )
    twins = [
        name
        for name in samples.keys() - sampled - random - states
        if samples[name].shape == samples[output].shape
    ]
    squashed = graph.fresh().ends_in_tanh(output, feeds)
    scaling, others = _scalings(graph, squashed, len(twins) > 1, meaning, setting)
    # ML-Agents gives every discrete policy an input for masks, whether it had any or not.
    needs_masks = setting.has_masks or "version_number" not in samples
    return GraphTeacher(
        runner=runner if inside else _batched(runner, probes, output, samples[output]),
        normalizer=normalizer,
        output=output,
        meaning=meaning,
        remembers=inside or any(wire.role in ("state", "start", "time") for wire in wires),
        scaling=scaling,
        other_scalings=others,
        uses_masks=needs_masks and any(wire.role == "masks" for wire in wires),
        **setting.fields(),
        **fields,
    )


@contextmanager
def naming_failures(setting: Setting) -> Iterator[None]:
    """Turns whatever a graph raises while it is tried into one line."""
    try:
        yield
    except FuzzyGymError:
        raise
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2][:300]
        raise FuzzyGymError(
            f"the teacher fails on the {setting.observations.size} features of "
            f"{setting.env.name}: {cause}"
        ) from error


def _upstream(values: list[Any], wires: Sequence[Wire], flow: Dataflow) -> list[Any]:
    """`values`, and the outputs that reach them at a later step by way of a state."""
    inputs = flow.inputs(values)
    states = [wire.output for wire in wires if wire.output and wire.port.name in inputs]
    earlier = [state for state in states if state not in values]
    return _upstream(values + earlier, wires, flow) if earlier else values


def _zeroed_if_idle(
    wire: Wire, upstream: list[Any], samples: dict[str, np.ndarray], flow: Dataflow
) -> Wire:
    """A state is no memory if it never reaches the action, or is only handed through."""
    if wire.output is None:
        return wire
    name = wire.port.name
    stays_zero = flow.inputs([wire.output, CONTROL]) == {name} and not samples[wire.output].any()
    return Wire(wire.port, "zeros") if stays_zero or name not in flow.inputs(upstream) else wire


def _require_state(
    graph: Graph, upstream: list[Any], wires: Sequence[Wire], flow: Dataflow, setting: Setting
) -> None:
    varying = {wire.port.name for wire in wires if wire.role in ("features", "state")}
    if not flow.has_lost_state(upstream, varying):
        return
    require(
        graph.is_original,
        "the teacher has a recurrent layer (an RNN, LSTM or GRU) that starts from the same state "
        "at every step, so it has lost its memory. Export it with the state as an input and an "
        "output, as in `action, h_out = forward(obs, h_in)`. If it was trained without a state, "
        "pass the module or a function in Python",
    )
    if graph.fresh() is graph:
        setting.notes.append(
            "The teacher's recurrent layer starts from the same state at every step, so it "
            "remembers nothing. If it should, make its state an argument that it returns."
        )


def _note_inputs(wires: Sequence[Wire], read: set[str], setting: Setting) -> None:
    for wire in wires:
        if wire.output:
            setting.notes.append(
                f"The teacher's {wire.port.name} is its last {wire.output}, zero at first."
            )
    columns = [wire.columns for wire in wires if wire.port.name in read]
    keys = [
        part.path for part in parts_of(setting.observations) if any(map(part.overlaps, columns))
    ]
    if 0 < len(keys) < len(setting.observations.keys):
        setting.notes.append(
            f"The teacher reads only the observation's {', '.join(map(repr, keys))}. The student "
            "may read all of it: leave out with a wrapper what your device cannot measure."
        )


def _single_row(graph: Graph, width: int) -> Graph:
    """Some exports leave the width open, or fix the batch at the number of environments."""
    match graph.inputs:
        case [Port(shape=(*batch, None)) as port]:
            graph.inputs = [port._replace(shape=(*batch, width))]
        case [Port(shape=(int(rows), int(columns)))] if rows > 1 and columns == width:
            return Repeating(graph)
    return graph


def _sample(runner: Runner, probes: np.ndarray) -> dict[str, np.ndarray]:
    """Every output through the first steps of some episodes."""
    memories = [runner.begin() for _ in range(_PROBES)]
    each = [
        runner(ObservationBatch((), features, None, memories), advance(memories))
        for features in np.split(probes, len(probes) // _PROBES)
    ]
    return {name: np.concatenate([step[name] for step in each]) for name in each[0]}


def _batched(runner: Runner, probes: np.ndarray, output: str, expected: np.ndarray) -> Runner:
    slack = 1e-4 * np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    for graph in runner.graph.batched([wire.axis for wire in runner.wires]):
        quick = replace(runner, graph=graph, at_once=True)
        with suppress(Exception):  # this form does not take batches after all
            rows = _sample(quick, probes)[output]
            if rows.shape == expected.shape and np.allclose(rows, expected, 0, slack, True):
                return quick
    return runner


def _scalings(
    graph: Graph, squashed: bool, has_twin: bool, meaning: str, setting: Setting
) -> tuple[str, tuple[str, ...]]:
    """The scaling to use, and others that are possible. A `twin` may be a mean's deviation."""
    space, asked = setting.actions, setting.action_scaling
    bounded = space.kind == "box" and space.bounded
    if asked is not None:
        require(asked in SCALINGS, f"action_scaling is one of {', '.join(SCALINGS)}, not {asked!r}")
        require(bounded or asked == "none", f"action_scaling={asked} needs bounded Box actions")
        return asked, ()
    if not bounded:
        return "none", ()
    rescale = () if np.all(space.low == -1) and np.all(space.high == 1) else ("rescale",)
    if meaning == "gaussian":
        if not (rescale and _has_weights(graph, _RLLIB_WEIGHTS)):
            return "none", (*rescale, "tanh")
        setting.notes.append(
            "RLlib trains on actions in [-1, 1] by default, so the means are rescaled to the "
            "action bounds."
        )
        return "rescale", ("none", "tanh")
    from_sb3 = _has_weights(graph, _SB3_WEIGHTS)
    if squashed and rescale and from_sb3:
        setting.notes.append(
            "Stable-Baselines3 exports this actor's actions in [-1, 1], so they are rescaled to "
            "the action bounds, as its predict does."
        )
        return "rescale", ()
    if has_twin and not squashed and all(_has_weights(graph, [layer]) for layer in _CLEANRL_SAC):
        setting.notes.append(
            "CleanRL's SAC actor gives its mean before tanh, so tanh and the action bounds are "
            "applied, as its get_action does."
        )
        return "tanh", ()
    if squashed:
        return "none", rescale
    return "none", ("tanh", *rescale) if has_twin and not from_sb3 else ()


def _has_weights(graph: Graph, layers: Sequence[str]) -> bool:
    return any(layer in name for name in graph.weight_names for layer in layers)
