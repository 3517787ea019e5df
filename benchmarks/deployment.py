"""Compressed policies against other ways to deploy their teachers.

    python benchmarks/deployment.py speed TEACHER FOLDER [TEACHER FOLDER ...]
    python benchmarks/deployment.py flash TEACHER FOLDER [TEACHER FOLDER ...]

FOLDER is what `fuzzy-gym compress TEACHER --out FOLDER` wrote. Both need the `benchmarks` extra;
`speed` needs gcc and `flash` the Arm compiler and QEMU. Each prints a Markdown table.
"""

import argparse
import logging
import re
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import emlearn
import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from stable_baselines3.common.policies import BasePolicy

from fuzzy_gym import load_policy
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.compression.teachers.sb3_zip import read_sb3_zip
from fuzzy_gym.export import render_header
from fuzzy_gym.runtime.locating import find_model
from fuzzy_gym.tasks.episodes import Act, Arena
from fuzzy_gym.tasks.seeds import Seeds

FIRMWARE = Path(__file__).parents[1] / "examples" / "firmware"
OBSERVATIONS, ROUNDS = 400, 7
TREE_LEAVES = (4, 16, 64, 256, 1024)
DAGGER_ROUNDS, GOOD_SCORE = 3, 0.98
IMITATION_EPISODES, SELECTION_EPISODES, TEST_EPISODES = 8, 10, 30

# Prints the CPU microseconds of one call. act() is in another file, so no call is optimised away.
C_TIMER = """
#include <stdio.h>
#include <time.h>
#include "policy.h"
int act(const float *observation, policy_action_t *action);
int main(void) {
    static float observations[%d][POLICY_OBS_DIM];
    policy_action_t action[POLICY_ACTION_DIM];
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
        self.teacher, self.policy = load_teacher(source), load_policy(folder)
        self.network = read_sb3_zip(find_model(source).file).policy
        self.arena, self.scratch = Arena(self.teacher.env.make), scratch
        self.name = f"{self.teacher.family} {self.teacher.env.name}"
        (scratch / "policy.h").write_text(render_header(self.policy))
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
        return self.arena.play(act, Seeds(purpose, 0).take(episodes)).returns.mean()

    def scorer(self, purpose: str, episodes: int) -> Callable[[Act], float]:
        """Scores on fixed seeds, where a random policy is 0 and the teacher 1."""
        play = partial(self.mean_return, purpose=purpose, episodes=episodes)
        floor, top = play(self.arena.random_policy(0)), play(self.teacher.act)
        return lambda act: (play(act) - floor) / (top - floor)


def run(*command: str | Path, stdin: bytes = b"") -> str:
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout.decode()


def microseconds(function: Callable[..., object], inputs: list) -> float:
    start = time.process_time()
    for one in inputs:
        function(one)
    return (time.process_time() - start) / len(inputs) * 1e6


def speed(case: Case) -> dict[str, str]:
    episodes = case.arena.play(case.policy.act, Seeds("evaluation", 0).take(5), record=True)
    raw = np.random.default_rng(0).choice(episodes.features, OBSERVATIONS)
    inputs = case.teacher.preprocess(raw)
    (case.scratch / "timer.c").write_text(C_TIMER)
    sources = ("-I", case.scratch, case.scratch / "timer.c", FIRMWARE / "act.c", "-lm")
    run("gcc", "-O3", *sources, "-o", case.scratch / "plain")
    run("gcc", "-O3", "-DPOLICY_UNROLL", *sources, "-o", case.scratch / "unrolled")
    session = case.session("teacher.onnx")
    contenders = (
        lambda: microseconds(partial(case.network.predict, deterministic=True), list(inputs)),
        lambda: microseconds(case.policy.predict, list(raw)),
        lambda: microseconds(case.policy.predict, [raw] * 5) / OBSERVATIONS,
        lambda: microseconds(partial(session.run, None), [{"inputs": x} for x in inputs[:, None]]),
        lambda: float(run(case.scratch / "plain", stdin=raw.tobytes())),
        lambda: float(run(case.scratch / "unrolled", stdin=raw.tobytes())),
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


def emlearn_trees(case: Case) -> tuple[int, Act]:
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
        return case.arena.play(driver, seeds.take(IMITATION_EPISODES), record=True).features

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
    return trees_flash(trees, case.scratch), partial(act, trees)


def trees_flash(trees: list, scratch: Path) -> int:
    models = [emlearn.convert(tree, method="inline", dtype="float") for tree in trees]
    source = "".join(model.save(name=f"tree{i}") for i, model in enumerate(models))
    calls = "".join(f"a[{i}] = tree{i}_predict(x, 0);" for i in range(len(trees)))
    (scratch / "trees.c").write_text(f"{source}\nvoid act(const float *x, float *a) {{ {calls} }}")
    options = "-Os -mthumb -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 -nostartfiles"
    options += " -ffunction-sections -fdata-sections -Wl,--gc-sections,--entry=act"
    files = ("-I", emlearn.includedir, scratch / "trees.c", "-o", scratch / "trees.elf")
    run("arm-none-eabi-gcc", *options.split(), *files)
    text, data = run("arm-none-eabi-size", scratch / "trees.elf").splitlines()[1].split()[:2]
    return int(text) + int(data)


def flash(case: Case) -> dict[str, str]:
    boards = {}
    for board in ("m0", "m4"):
        output = run("make", "-C", case.scratch, "-f", FIRMWARE / "Makefile", board)
        boards[board] = {k: int(v) for k, v in re.findall(r"^(.*): (\d+)$", output, re.MULTILINE)}
    m0, m4 = boards.values()
    score = case.scorer("evaluation", TEST_EPISODES)
    contenders = {
        "Ours": (m4["flash bytes"], case.policy.act),
        "int8 network": int8_network(case),
        "emlearn trees": emlearn_trees(case),
    }
    return {
        "Constants": f"{case.policy.nbytes:,}",
        **{name: f"{size:,} ({score(act):.2f})" for name, (size, act) in contenders.items()},
        "M0 flash": f"{m0['flash bytes']:,}",
        "Code, M0 / M4": f"{m0['code bytes']} / {m4['code bytes']}",
        "Stack, M0 / M4": f"{m0['stack bytes']} / {m4['stack bytes']}",
        "Instructions, M0 / M4": f"{m0['instructions']:,} / {m4['instructions']:,}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["speed", "flash"])
    parser.add_argument("paths", nargs="+", type=Path, metavar="TEACHER FOLDER")
    args = parser.parse_args()
    if len(args.paths) % 2:
        parser.error("give a folder for each teacher")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    measure = speed if args.measure == "speed" else flash
    for row, (source, folder) in enumerate(zip(args.paths[::2], args.paths[1::2], strict=True)):
        with tempfile.TemporaryDirectory() as scratch:
            case = Case(source, folder, Path(scratch))
            cells = {"Teacher": case.name, **measure(case)}
        if row == 0:
            print("|", " | ".join(cells), "|\n" + "|---" * len(cells) + "|")
        print("|", " | ".join(cells.values()), "|", flush=True)


if __name__ == "__main__":
    main()
