"""The teacher behind any computation `Graph`: ONNX, TorchScript, `torch.export` or a live module.

A format supplies a `Graph` and a `GraphSource`. `GraphSource.build_from` then wires its inputs,
chooses its output, and checks that the result is deterministic and has kept its state.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import logit

from fuzzy_gym.compression.teachers.base import (
    EpisodeState,
    LoadOptions,
    TargetEnv,
    Teacher,
    TeacherSource,
    bit_scores,
    count_step,
)
from fuzzy_gym.compression.teachers.normalization import Normalizer, find_normalizer
from fuzzy_gym.compression.teachers.wiring import (
    CONTROL,
    RANDOM,
    Dataflow,
    Port,
    Wire,
    choose_output,
    input_notes,
    wire_inputs,
)
from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.simulation.actors import ObservationBatch
from fuzzy_gym.simulation.task import Task

SCALINGS = ("none", "rescale", "tanh")
# Parts of the names of weights, which show the library that trained a network.
_SB3_WEIGHTS = ("latent_pi.", "mlp_extractor.", "mu.0.")
_CLEANRL_SAC_WEIGHTS = ("fc_mean.", "fc_logstd.")
_RLLIB_WEIGHTS = ("_logits._model.", "pi.net.mlp.")
_PROBE_EPISODES, _PROBE_STEPS = 7, 3
_TRIAL_EPISODES = 8


class Graph(ABC):
    """A network from another framework: arrays in, arrays out. It pickles and uses one thread."""

    inputs: Sequence[Port]
    n_parameters: int
    weight_names: Sequence[str]
    # Whether it is the author's code with all its arguments, so that no state can have been lost.
    is_original = False

    @abstractmethod
    def run(self, feeds: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Its outputs by name, in their order, given an array for each of `inputs`."""

    @abstractmethod
    def ends_in_tanh(self, output: str, feeds: Sequence[np.ndarray]) -> bool:
        """Whether nothing but reshaping stands between a tanh and this output."""

    @abstractmethod
    def trace(self, feeds: Sequence[np.ndarray]) -> Dataflow:
        """What its outputs depend on."""

    def batched(self, axes: Sequence[int | None]) -> Iterator["Graph"]:
        """Variants that might take any length along these axes of its inputs. Each is checked."""
        yield self

    def fresh(self) -> "Graph":
        """Itself or, if it keeps a state inside, a copy for one new episode."""
        return self


class _FixedBatchGraph(Graph):
    """Runs a graph with one input and a fixed batch on a single row, by repeating that row."""

    def __init__(self, graph: Graph) -> None:
        [port] = graph.inputs
        self._graph, self._rows = graph, port.unit_shape[0]
        self.inputs = [port._replace(shape=(1, *port.shape[1:]))]
        self.n_parameters, self.weight_names = graph.n_parameters, graph.weight_names

    def run(self, feeds: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        outputs = self._graph.run([feeds[0].repeat(self._rows, axis=0)])
        return {name: rows[:1] for name, rows in outputs.items() if rows.ndim}

    def ends_in_tanh(self, output: str, feeds: Sequence[np.ndarray]) -> bool:
        return self._graph.ends_in_tanh(output, [feeds[0].repeat(self._rows, axis=0)])

    def trace(self, feeds: Sequence[np.ndarray]) -> Dataflow:
        return self._graph.trace([feeds[0].repeat(self._rows, axis=0)])

    def batched(self, axes: Sequence[int | None]) -> Iterator[Graph]:
        return self._graph.batched(axes)


@dataclass(kw_only=True)
class _GraphEpisode(EpisodeState):
    """`state` has an array for each output that is fed back."""

    graph: Graph | None  # the episode's own copy, if the graph keeps a state inside


@dataclass(frozen=True)
class Runner:
    """Feeds a graph by its `wires`: whole batches if it `takes_batches`, and else row by row.

    An output that is `rechecked` might be a sample, so it is computed twice and compared.
    """

    graph: Graph
    wires: Sequence[Wire]
    takes_batches: bool = False
    rechecked: str | None = None

    def begin(self) -> EpisodeState:
        ports = {wire.output: wire.port for wire in self.wires if wire.output}
        state = {name: np.zeros(port.unit_shape or 1, port.dtype) for name, port in ports.items()}
        graph = self.graph.fresh()
        return _GraphEpisode(state=state, graph=None if graph is self.graph else graph)

    def __call__(self, batch: ObservationBatch, steps: np.ndarray | None) -> dict[str, np.ndarray]:
        """Each output as rows (n, k). `batch.features` are already normalised."""
        count = len(batch.features)
        steps = np.zeros(count) if steps is None else steps
        if self.takes_batches:
            return self._run(batch, steps, slice(count))
        results = [self._run(batch, steps, slice(row, row + 1)) for row in range(count)]
        return {name: np.concatenate([row[name] for row in results]) for name in results[0]}

    def feeds(self, batch: ObservationBatch, steps: np.ndarray, rows: slice) -> list[np.ndarray]:
        features, feeds = batch.features[rows], []
        for wire in self.wires:
            shape, axis = list(wire.port.unit_shape), wire.batch_axis
            if axis is not None:
                shape[axis] = len(features)
            match wire.role:
                case "features":
                    values = features[:, wire.columns]
                case "state":
                    states = [episode.state[wire.output] for episode in batch.memories[rows]]
                    values = np.concatenate(states, axis)
                case "masks" if batch.masks is not None:
                    values = batch.masks[rows]
                case "start":
                    values = steps[rows] == 0
                case "time":
                    values = steps[rows]
                case "zeros":
                    values = np.zeros(shape)
                case _:  # a flag that is always true, or masks in an environment without any
                    values = np.ones(shape)
            feeds.append(values.astype(wire.port.dtype).reshape(shape))
        return feeds

    def _run(
        self, batch: ObservationBatch, steps: np.ndarray, rows: slice
    ) -> dict[str, np.ndarray]:
        memories = batch.memories[rows]
        count = len(memories)
        graph = (memories[0] and memories[0].graph) or self.graph
        outputs = graph.run(self.feeds(batch, steps, rows))
        if name := self.rechecked:
            again = graph.run(self.feeds(batch, steps, rows))
            require(
                np.array_equal(outputs[name], again[name], equal_nan=True),
                f"the teacher samples its action: {name} had two values for one observation. "
                "Export the mean or the logits, or name them with --teacher-output",
            )
        for wire in self.wires:
            if wire.output is not None:
                states = np.split(np.atleast_1d(outputs[wire.output]), count, wire.batch_axis or 0)
                for memory, state in zip(memories, states, strict=True):
                    memory.state[wire.output] = state
        return {
            name: values.reshape(count, values.size // count)
            for name, values in outputs.items()
            if values.size % count == 0
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class GraphTeacher(Teacher):
    """Reads the action from one `output` of a graph.

    Attributes:
        meaning: What `choose_output` found the output to be.
        scaling: Which of `SCALINGS` turns the output into a Box action.
        other_scalings: Those that the graph leaves possible, which `doubt` tries.
    """

    runner: Runner
    normalizer: Normalizer
    output: str
    meaning: str
    keeps_state_inside: bool
    scaling: str = "none"
    other_scalings: tuple[str, ...] = ()

    @property
    def n_parameters(self) -> int:
        return self.runner.graph.n_parameters

    @property
    def has_memory(self) -> bool:
        has_state = any(wire.role in ("state", "start", "time") for wire in self.runner.wires)
        return has_state or self.keeps_state_inside

    def begin(self, seed: int) -> EpisodeState:
        return self.runner.begin()

    def doubt(self, returns: np.ndarray) -> str | None:
        """Plays a few episodes under each of `other_scalings`, to see if one is clearly better."""
        baseline = self._trial_returns() if self.other_scalings else None
        for scaling in self.other_scalings:
            gains = replace(self, scaling=scaling)._trial_returns() - baseline
            if gains.mean() > 0.05 * abs(np.mean(returns)) + gains.std() / np.sqrt(len(gains)):
                return (
                    f"The teacher returns {gains.mean():.4g} more when its output is scaled to "
                    "the action bounds in another way, so its export may have left that step out. "
                    f"Pass --action-scaling {scaling} for that, or --action-scaling "
                    f"{self.scaling} to keep it as it is read now."
                )
        return None

    def _trial_returns(self) -> np.ndarray:
        with Task(self.env, masked=self.uses_masks) as task:
            return task.play(self, range(_TRIAL_EPISODES)).returns

    def _forward(self, batch: ObservationBatch) -> np.ndarray:
        steps, space = count_step(batch.memories), self.action_space
        normalized = batch._replace(features=self.normalizer(batch.features, steps))
        rows = self.runner(normalized, steps)[self.output]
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
        if self.meaning in ("probabilities", "logits"):
            logits = rows if self.meaning == "logits" else logit(rows.clip(1e-6, 1 - 1e-6))
            return bit_scores(logits)
        if space.kind != "box":
            return rows if self.meaning == "scores" else self.one_hot(rows)
        if self.scaling == "none":
            return rows
        unit = np.tanh(rows) if self.scaling == "tanh" else rows
        return space.low + 0.5 * (unit + 1) * (space.high - space.low)


class GraphSource(TeacherSource):
    """A source whose teacher is a `Graph`. A subclass sets `graph`, and `file` if it has one."""

    accepted_options = ("vec_normalize", "teacher_output", "action_scaling")
    graph: Graph
    file: Path | None = None

    def build(self, env: TargetEnv, options: LoadOptions) -> Teacher:
        return self.build_from(self.graph, env, options)

    def build_from(self, graph: Graph, env: TargetEnv, options: LoadOptions) -> GraphTeacher:
        normalizer, notes = find_normalizer(env, options, beside=self.file)
        normalizer = normalizer or Normalizer(env.observation_space)
        graph = _for_single_rows(graph, env.observation_space.size)
        keeps_state = graph.fresh() is not graph

        # Wire the inputs, then run it twice on the same observations to see what is sampled.
        probes = normalizer(_probes_at_all_scales(normalizer))
        with explaining_failures(env):
            zeros = [np.zeros(port.unit_shape, port.dtype) for port in graph.inputs]
            flow = graph.trace(zeros)
            outputs = [Port(name, array.shape) for name, array in graph.fresh().run(zeros).items()]
            read = flow.inputs([CONTROL, *(port.name for port in outputs)])
            wires = wire_inputs(graph.inputs, outputs, read, env)
            samples, again = (_run_probes(Runner(graph, wires), probes) for _ in range(2))
        states = {wire.output for wire in wires}
        random = {name for name in samples if RANDOM in flow.origins(flow.upstream([name], wires))}
        sampled = {name for name in samples if not np.array_equal(samples[name], again[name], True)}
        if keeps_state:
            sampled |= random  # a step cannot be repeated to check it

        output, meaning, output_notes = choose_output(
            samples,
            env,
            sampled=sampled,
            random=random,
            states=states,
            asked=options.teacher_output,
        )
        require(
            not np.isnan(samples[output]).all(),
            "the teacher answers NaN to every observation: its training diverged. Use an earlier "
            "checkpoint",
        )

        # Only what reaches the chosen output counts as memory or as noise.
        upstream = flow.upstream([output, CONTROL], wires)
        wires = [_zeroed_if_idle(wire, upstream, samples, flow) for wire in wires]
        varying = {wire.port.name for wire in wires if wire.role in ("features", "state")}
        notes += output_notes
        if flow.has_lost_state(upstream, varying):
            notes += _accept_lost_state(graph, keeps_state)
        notes += input_notes(wires, flow.inputs(upstream), env.observation_space)
        may_sample = RANDOM in flow.origins(upstream) and not keeps_state
        runner = Runner(graph, wires, rechecked=output if may_sample else None)

        # The graph's last operator and its other outputs hint at how its action is scaled.
        first_step = ObservationBatch((), probes, None, [runner.begin()])
        feeds = runner.feeds(first_step, np.zeros(1), slice(1))
        squashed = graph.fresh().ends_in_tanh(output, feeds)
        plain = samples.keys() - sampled - random - states
        has_twin = sum(samples[name].shape == samples[output].shape for name in plain) > 1
        scaling, other_scalings, scaling_notes = _choose_scaling(
            graph, env.action_space, options.action_scaling, meaning, squashed, has_twin
        )
        # ML-Agents gives every discrete policy an input for masks, whether it had any or not.
        needs_masks = env.has_masks or "version_number" not in samples
        return GraphTeacher(
            runner=runner if keeps_state else _batched(runner, probes, output, samples[output]),
            normalizer=normalizer,
            output=output,
            meaning=meaning,
            keeps_state_inside=keeps_state,
            scaling=scaling,
            other_scalings=other_scalings,
            uses_masks=needs_masks and any(wire.role == "masks" for wire in wires),
            notes=(*notes, *scaling_notes),
            **self.teacher_fields(env),
        )


@contextmanager
def explaining_failures(env: TargetEnv) -> Iterator[None]:
    """Turns whatever a graph raises while it is tried into a one-line `FuzzyGymError`."""
    try:
        yield
    except FuzzyGymError:
        raise
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2][:300]
        raise FuzzyGymError(
            f"the teacher fails on the {env.observation_space.size} features of "
            f"{env.source.name}: {cause}"
        ) from error


def _zeroed_if_idle(
    wire: Wire, upstream: list[Any], samples: dict[str, np.ndarray], flow: Dataflow
) -> Wire:
    """Feed zeros to a state that never reaches the action, or that is only passed through."""
    if wire.output is None:
        return wire
    name = wire.port.name
    stays_zero = flow.inputs([wire.output, CONTROL]) == {name} and not samples[wire.output].any()
    return Wire(wire.port, "zeros") if stays_zero or name not in flow.inputs(upstream) else wire


def _accept_lost_state(graph: Graph, keeps_state: bool) -> list[str]:
    """Refuse an export whose recurrent layer has no state. Its author's code only gets a note."""
    require(
        graph.is_original,
        "the teacher has a recurrent layer (an RNN, LSTM or GRU) that starts from the same state "
        "at every step, so it has lost its memory. Export it with the state as an input and an "
        "output, as in `action, h_out = forward(obs, h_in)`. If it was trained without a state, "
        "pass the module or a function in Python",
    )
    note = (
        "The teacher's recurrent layer starts from the same state at every step, so it "
        "remembers nothing. If it should, make its state an argument that it returns."
    )
    return [] if keeps_state else [note]


def _for_single_rows(graph: Graph, width: int) -> Graph:
    """Some exports leave the width open, or fix the batch at the number of environments."""
    match graph.inputs:
        case [Port(shape=(*batch, None)) as port]:
            graph.inputs = [port._replace(shape=(*batch, width))]
        case [Port(shape=(int(rows), int(columns)))] if rows > 1 and columns == width:
            return _FixedBatchGraph(graph)
    return graph


def _probes_at_all_scales(normalizer: Normalizer) -> np.ndarray:
    """Probe features, and as many again that close in on zero or on the middle of the bounds.

    A controller saturates over most of a wide space, where its outputs show little about it.
    """
    space, features = normalizer.space, normalizer.probe_features(_PROBE_EPISODES * _PROBE_STEPS)
    middle = np.where(np.isfinite(space.bounds).all(axis=0), space.bounds, 0).mean(axis=0)
    centers = np.resize([np.zeros(space.size), middle], features.shape).clip(space.low, space.high)
    nearer = centers + np.geomspace(0.1, 1e-6, len(features))[:, None] * (features - centers)
    return np.vstack([features, np.where(space.discrete, features, nearer)])


def _run_probes(runner: Runner, probes: np.ndarray) -> dict[str, np.ndarray]:
    """Every output, with the probes as the first steps of some episodes."""
    episodes = [runner.begin() for _ in range(_PROBE_EPISODES)]
    steps = [
        runner(ObservationBatch((), features, None, episodes), count_step(episodes))
        for features in np.split(probes, len(probes) // _PROBE_EPISODES)
    ]
    return {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}


def _batched(runner: Runner, probes: np.ndarray, output: str, expected: np.ndarray) -> Runner:
    """A runner that takes batches, if one gives the `expected` output of single rows."""
    slack = 1e-4 * np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    for graph in runner.graph.batched([wire.batch_axis for wire in runner.wires]):
        candidate = replace(runner, graph=graph, takes_batches=True)
        with suppress(Exception):  # this variant does not take batches after all
            rows = _run_probes(candidate, probes)[output]
            if rows.shape == expected.shape and np.allclose(rows, expected, 0, slack, True):
                return candidate
    return runner


def _choose_scaling(
    graph: Graph, space: Space, asked: str | None, meaning: str, squashed: bool, has_twin: bool
) -> tuple[str, tuple[str, ...], list[str]]:
    """The scaling to use, the others that remain possible, and notes for the report.

    Args:
        squashed: Whether the output comes from a tanh.
        has_twin: Whether another output has its shape, as a mean's standard deviation does.
    """
    bounded = space.kind == "box" and space.bounded
    if asked is not None:
        require(asked in SCALINGS, f"action_scaling is one of {', '.join(SCALINGS)}, not {asked!r}")
        require(bounded or asked == "none", f"action_scaling={asked} needs bounded Box actions")
    if asked is not None or not bounded:
        return asked or "none", (), []
    rescale = () if np.all(space.low == -1) and np.all(space.high == 1) else ("rescale",)
    if meaning == "gaussian":
        if not (rescale and _has_weights(graph, *_RLLIB_WEIGHTS)):
            return "none", (*rescale, "tanh"), []
        note = (
            "RLlib trains on actions in [-1, 1] by default, so the means are rescaled to the "
            "action bounds."
        )
        return "rescale", ("none", "tanh"), [note]
    from_sb3 = _has_weights(graph, *_SB3_WEIGHTS)
    if squashed and rescale and from_sb3:
        note = (
            "Stable-Baselines3 exports this actor's actions in [-1, 1], so they are rescaled to "
            "the action bounds, as its predict does."
        )
        return "rescale", (), [note]
    if squashed:
        return "none", rescale, []
    if has_twin and all(_has_weights(graph, layer) for layer in _CLEANRL_SAC_WEIGHTS):
        note = (
            "CleanRL's SAC actor gives its mean before tanh, so tanh and the action bounds are "
            "applied, as its get_action does."
        )
        return "tanh", (), [note]
    return "none", ("tanh", *rescale) if has_twin and not from_sb3 else (), []


def _has_weights(graph: Graph, *layers: str) -> bool:
    return any(layer in name for name in graph.weight_names for layer in layers)
