"""Compressed policies on emulated chips, and against other ways to deploy their teachers."""

import logging
import re
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from stable_baselines3.common.policies import BasePolicy

from benchmarks import Benchmark, Places, Result
from benchmarks.compression import CASES, benchmark, student
from fuzzy_gym import load_policy
from fuzzy_gym.compression.readable import description
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.compression.teachers.numpy_network import NetworkTeacher
from fuzzy_gym.compression.teachers.sb3_zip import read_sb3_zip
from fuzzy_gym.export import header_of_file, render_header
from fuzzy_gym.export.files import FIRMWARE
from fuzzy_gym.runtime.model_paths import find_model
from fuzzy_gym.simulation.actors import Act, FunctionActor, random_actor
from fuzzy_gym.simulation.scenario import Seeds
from fuzzy_gym.simulation.task import Task

OBSERVATIONS, ROUNDS = 400, 7
TREE_LEAVES = (4, 16, 64, 256, 1024)
DAGGER_ROUNDS, GOOD_SCORE = 3, 0.98
IMITATION_EPISODES, SELECTION_EPISODES, TEST_EPISODES = 8, 10, 30

# Prints the CPU microseconds of one call. act() is in another file, so no call is optimised away.
C_TIMER = """
#include <stdio.h>
#include <time.h>
#include "act.h"
int main(void) {
    static input_t observations[%d][POLICY_OBS_DIM];
    output_t action[POLICY_ACTION_DIM];
    size_t count = fread(observations, sizeof *observations, %d, stdin), calls = 0;
    clock_t start = clock();
    for (; clock() - start < CLOCKS_PER_SEC / 50; calls += 10 * count)
        for (size_t i = 0; i < 10; i++)
            for (size_t j = 0; j < count; j++) act(observations[j], action);
    printf("%%f", 1e6 * (clock() - start) / CLOCKS_PER_SEC / calls);
}
""" % (OBSERVATIONS, OBSERVATIONS)  # noqa: UP031 (C is full of braces)


class Actor(torch.nn.Module):
    """The teacher's deterministic action, without its normalisation or rescaling."""

    def __init__(self, network: BasePolicy) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.network._predict(inputs, deterministic=True)


class Case:
    """A teacher in each of its forms, and its compressed policy."""

    def __init__(self, source: Path, folder: Path, scratch: Path) -> None:
        teacher = load_teacher(source)
        assert isinstance(teacher, NetworkTeacher)
        self.teacher, self.policy = teacher, load_policy(folder)
        self.network = read_sb3_zip(find_model(source).file).policy
        self.task, self.scratch = Task(self.teacher.env), scratch
        self.header = header_of_file(folder)
        (scratch / "policy.h").write_text(self.header)
        torch.onnx.export(
            Actor(self.network),
            (torch.zeros(1, self.teacher.observation_space.size),),
            scratch / "teacher.onnx",
            input_names=["inputs"],
            dynamic_axes={"inputs": {0: "batch"}},
            dynamo=False,
        )

    def session(self, file: str) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        return onnxruntime.InferenceSession(self.scratch / file, options)

    def mean_return(self, act: Act, purpose: str, episodes: int) -> float:
        return self.task.play(FunctionActor(act), Seeds(purpose, 0).take(episodes)).returns.mean()

    def scorer(self, purpose: str, episodes: int) -> Callable[[Act], float]:
        """Scores on fixed seeds, where a random policy is 0 and the teacher 1."""
        play = partial(self.mean_return, purpose=purpose, episodes=episodes)
        space, seeds = self.task.action_space, Seeds(purpose, 0).take(episodes)
        floor = self.task.play(
            random_actor(space, self.task.play(self.teacher, seeds[:1], True).actions), seeds
        ).returns.mean()
        top = play(self.teacher.act)
        return lambda act: (play(act) - floor) / (top - floor)


def run(*command: str | Path, stdin: bytes = b"") -> str:
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout.decode()


def microseconds(function: Callable[..., object], inputs: list) -> float:
    start = time.process_time()
    for argument in inputs:
        function(argument)
    return (time.process_time() - start) / len(inputs) * 1e6


def speed(case: Case) -> dict[str, str]:
    episodes = case.task.play(case.policy, Seeds("evaluation", 0).take(5), record=True)
    raw = np.random.default_rng(0).choice(episodes.features, OBSERVATIONS).astype(np.float32)
    inputs, scales = case.teacher.preprocess(raw), case.policy.scales
    requests = (raw if scales is None else scales.encode(raw).astype(np.int16)).tobytes()
    (case.scratch / "timer.c").write_text(C_TIMER)
    includes = ("-I", case.scratch, "-I", FIRMWARE)
    sources = (*includes, case.scratch / "timer.c", FIRMWARE / "act.c", "-lm")
    run("gcc", "-O3", *sources, "-o", case.scratch / "plain")
    run("gcc", "-O3", "-DPOLICY_UNROLL", *sources, "-o", case.scratch / "unrolled")
    session = case.session("teacher.onnx")
    contenders = (
        lambda: microseconds(partial(case.network.predict, deterministic=True), list(inputs)),
        lambda: microseconds(case.policy.predict, list(raw)),
        lambda: microseconds(case.policy.predict, [raw] * 5) / OBSERVATIONS,
        lambda: microseconds(partial(session.run, None), [{"inputs": x} for x in inputs[:, None]]),
        lambda: float(run(case.scratch / "plain", stdin=requests)),
        lambda: float(run(case.scratch / "unrolled", stdin=requests)),
    )
    # Interleaved, so that a change in the machine's load falls on all of them.
    rounds = [[contender() for contender in contenders] for _ in range(ROUNDS)]
    sb3, numpy, batched, ort, c, unrolled = np.median(rounds, axis=0)
    return {
        "SB3": f"{sb3:.0f}",
        "`predict`": f"{numpy:.1f} ({sb3 / numpy:.1f}x)",
        "In a batch": f"{batched:.2f}",
        "onnxruntime": f"{ort:.1f}",
        "C": f"{c:.3f} ({ort / c:.0f}x)",
        "C, unrolled": f"{unrolled:.3f} ({ort / unrolled:.0f}x)",
    }


def int8_network(case: Case) -> tuple[int, Act]:
    """The bytes of its arrays alone: the code that runs them is not counted."""
    quantize_dynamic(case.scratch / "teacher.onnx", case.scratch / "int8.onnx")
    arrays = onnx.load(case.scratch / "int8.onnx").graph.initializer
    session, space = case.session("int8.onnx"), case.teacher.action_space

    def act(features: np.ndarray) -> np.ndarray:
        # One at a time, as on a device: the activations' scales depend on the batch.
        rows = case.teacher.preprocess(features)[:, None]
        actions = np.concatenate([session.run(None, {"inputs": row})[0] for row in rows])
        if space.kind != "box":
            return actions
        if case.network.squash_output:
            return case.network.unscale_action(actions)
        return actions.clip(space.low, space.high).astype(space.dtype)

    return sum(onnx.numpy_helper.to_array(array).nbytes for array in arrays), act


def emlearn_trees(case: Case) -> tuple[str, Act]:
    """A tree for each action dimension: the smallest that scores well, or else the best."""
    space, seeds = case.teacher.action_space, Seeds("imitation", 0)
    kind = DecisionTreeRegressor if space.kind == "box" else DecisionTreeClassifier

    def fit(features: np.ndarray, leaves: int) -> list:
        targets = case.teacher.act(features).reshape(len(features), -1)
        return [kind(max_leaf_nodes=leaves, random_state=0).fit(features, y) for y in targets.T]

    def act(trees: list, features: np.ndarray) -> np.ndarray:
        columns = [tree.predict(features, check_input=False) for tree in trees]
        return space.unflatten(np.column_stack(columns))

    def visit(driver: Act) -> np.ndarray:
        played = case.task.play(FunctionActor(driver), seeds.take(IMITATION_EPISODES), record=True)
        return played.features.astype(np.float32)

    features = visit(case.teacher.act)
    for leaves in TREE_LEAVES[:DAGGER_ROUNDS]:
        features = np.concatenate([features, visit(partial(act, fit(features, leaves)))])
    score, tried = case.scorer("selection", SELECTION_EPISODES), []
    for leaves in TREE_LEAVES:
        trees = fit(features, leaves)
        tried.append((score(partial(act, trees)), trees))
        if tried[-1][0] >= GOOD_SCORE:
            break
    _, trees = max(tried, key=lambda pair: pair[0])
    return trees_header(case, trees, features), partial(act, trees)


def trees_header(case: Case, trees: list, features: np.ndarray) -> str:
    """Our header, for its test vectors, with the trees in place of the entry that is measured."""
    import emlearn

    models = [emlearn.convert(tree, method="inline", dtype="float") for tree in trees]
    source = "".join(model.save(name=f"tree{i}") for i, model in enumerate(models))
    source = re.sub(r"^ *(?=\w+ tree\d+_predict)", "static ", source, flags=re.MULTILINE)
    calls = "".join(f"a[{i}] = tree{i}_predict(x, 0);" for i in range(len(trees)))
    return f"""#pragma GCC system_header
{render_header(case.policy.as_float(), observations=features)}
{source}
static inline int trees(const float *x, policy_action_t *a) {{ {calls} return 0; }}
#define policy_act trees
"""


def on_board(header: str, board: str, scratch: Path) -> dict[str, int]:
    (scratch / "policy.h").write_text(header)
    output = run("make", "-C", scratch, "-f", FIRMWARE / "Makefile", board)
    return {name: int(n) for name, n in re.findall(r"^(.*): (\d+)$", output, re.MULTILINE)}


def flash(case: Case) -> dict[str, str]:
    score = case.scorer("evaluation", TEST_EPISODES)

    def cells(header: str, act: Act) -> tuple[str, str]:
        m0, m4 = (on_board(header, board, case.scratch) for board in ("m0", "m4"))
        on_m0 = f"{m0['flash bytes']:,}; {m0['instructions']:,}"
        return f"{m4['flash bytes']:,} ({score(act):.2f})", on_m0

    size, act = int8_network(case)
    compressed, trees = cells(case.header, case.policy.act), cells(*emlearn_trees(case))
    return {
        "fuzzy-gym": compressed[0],
        "int8 network": f"{size:,} ({score(act):.2f})",
        "emlearn trees": trees[0],
        "fuzzy-gym, M0": compressed[1],
        "emlearn trees, M0": trees[1],
    }


def chips(name: str, seed: int, places: Places) -> Result:
    folder = student(name, seed, places)
    policy, scratch = load_policy(folder), folder / "firmware"
    scratch.mkdir(exist_ok=True)
    m0, m4, uno = (
        on_board(header_of_file(folder), board, scratch) for board in ("m0", "m4", "avr")
    )
    return {
        "Student": description(policy),
        "Constants": f"{policy.nbytes:,}",
        "M0 flash": f"{m0['flash bytes']:,}",
        "M0 stack": f"{m0['stack bytes']:,}",
        "M0 instructions": f"{m0['instructions']:,}",
        "M4 flash": f"{m4['flash bytes']:,}",
        "M4 instructions": f"{m4['instructions']:,}",
        "Uno flash": f"{uno['flash bytes']:,}",
        "Uno µs": f"{uno['microseconds']:,}",
    }


def of_case(measure: Callable[[Case], Result], name: str, seed: int, places: Places) -> Result:
    folder = student(name, seed, places)
    logging.disable(logging.WARNING)  # the ONNX tools give advice on every call
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        case = Case(CASES[name].teacher(places), folder, Path(scratch))
        with case.task:
            return measure(case)


SMALL = "PPO CartPole", "DQN MountainCar", "SAC Pendulum"
ON_CHIPS = "PPO CartPole", "SAC Pendulum", "Upkie"
BENCHMARKS: dict[str, Benchmark] = {
    "chips": benchmark(chips, [name + form for name in ON_CHIPS for form in ("", ", in integers")]),
    "inference": benchmark(partial(of_case, speed), [*SMALL, "SAC Walker2d"]),
    "flash": benchmark(partial(of_case, flash), [f"{name}, in integers" for name in SMALL]),
}
