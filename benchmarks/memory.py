"""Students with memory: size, verdict and time, and their return when the compiled C plays."""

import ctypes
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import rl_zoo3.import_envs  # noqa: F401 (registers the NoVel tasks)
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import fuzzy_gym
from benchmarks import Benchmark, Places, Result
from fuzzy_gym.agents import CompressedAgent
from fuzzy_gym.compression.teachers import Teacher, load_teacher
from fuzzy_gym.export.host import find_compiler
from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.memory import EarlierAction, Memory
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped
from fuzzy_gym.simulation.environment.spaces import from_gymnasium
from fuzzy_gym.simulation.task import Task

# Test seeds, which no compression plays.
LOOP_SEEDS = range(200)
SERVO_GAINS, DELAY, REFINING_STEPS = (-20.0, -6.0), 2, 200_000
SHIM = """#include "policy.h"
static policy_state_t state;
void reset(void) { policy_reset(&state); }
int step(const float *observation, double *action)
{
    policy_action_t output[POLICY_ACTION_DIM] = {0};
    int status = policy_step(&state, observation, output);
    *action = output[0];
    return status;
}
"""


class Oven(gym.Env):
    """A heater and cooler with a lag bring an oven to a target, against an unknown load."""

    metadata = {"feature_names": ["target", "temperature"], "action_names": ["power"]}  # noqa: RUF012
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.target, self.load = self.np_random.uniform([-2, -0.4], [2, 0.4])
        self.temperature, self.heat, self.time = 0.0, 0.0, 0
        return np.array([self.target, self.temperature], np.float32), {}

    def step(self, action: np.ndarray) -> tuple:
        self.heat += 0.5 * (min(max(float(action[0]), -1), 1) - self.heat)
        self.temperature += 0.1 * (self.heat + self.load - 0.1 * self.temperature)
        self.time += 1
        cost = abs(self.target - self.temperature)
        return (
            np.array([self.target, self.temperature], np.float32),
            -cost,
            False,
            self.time == 200,
            {},
        )


class PI:
    """Its anti-windup holds the integral within +-4."""

    def reset(self) -> None:
        self.integral = 0.0

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        error = float(observation[0] - observation[1])
        self.integral = min(max(self.integral + error, -4.0), 4.0)
        return np.array([min(max(2.5 * error + 0.2 * self.integral, -1), 1)], np.float32)


class Differencing:
    """A teacher that needs speeds, given them as `estimate(observation, previous)` works out."""

    def __init__(self, folder: Path, estimate: Callable[[np.ndarray, np.ndarray], np.ndarray]):
        self.teacher, self.estimate = load_teacher(folder), estimate
        self.previous: np.ndarray | None = None

    def reset(self) -> None:
        self.previous = None

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        previous = observation if self.previous is None else self.previous
        self.previous = observation.copy()
        return self.teacher.act(self.estimate(observation, previous)[None])[0]


def pendulum_state(now: np.ndarray, before: np.ndarray) -> np.ndarray:
    turned = np.arctan2(now[1] * before[0] - now[0] * before[1], now[:2].dot(before[:2]))
    return np.array([now[0], now[1], turned / 0.05])


def cartpole_state(now: np.ndarray, before: np.ndarray) -> np.ndarray:
    speeds = (now - before) / 0.02
    return np.array([now[0], speeds[0], now[2], speeds[2]])


def recurrent_ppo(folder: Path) -> Teacher:
    """An LSTM of 16 units, trained until it has balanced all of 20 episodes."""
    task, model_file, statistics = (
        "CartPoleNoVel-v1",
        folder / "model.zip",
        folder / "vecnormalize.pkl",
    )
    if not model_file.exists():
        env = VecNormalize(make_vec_env(task, 16, seed=0), gamma=0.98)
        model = RecurrentPPO(
            "MlpLstmPolicy",
            env,
            learning_rate=3e-3,
            n_steps=32,
            batch_size=512,
            n_epochs=10,
            gamma=0.98,
            gae_lambda=0.8,
            policy_kwargs={
                "lstm_hidden_size": 16,
                "net_arch": {"pi": [16], "vf": [32]},
                "activation_fn": torch.nn.ReLU,
                "ortho_init": False,
            },
            seed=0,
        )
        for _ in range(50):
            model.learn(10_240, reset_num_timesteps=False)
            teacher = load_teacher(model, task)
            with Task(teacher.env, teacher) as test:
                returns = test.play(teacher, range(1000, 1020)).returns
            if returns.mean() == 500:
                break
        else:
            raise RuntimeError("RecurrentPPO did not learn to balance")
        folder.mkdir(parents=True, exist_ok=True)
        env.save(str(statistics))
        model.save(model_file)
    return load_teacher(model_file, task, vec_normalize=statistics)


def teacher_of(case: str, agents: Path, out: Path) -> Teacher:
    if case == "pi":
        return load_teacher(PI(), Oven)
    if case == "lstm":
        return recurrent_ppo(out / "recurrent-ppo")
    run, estimate, env = {
        "pendulum": ("sac/Pendulum-v1_1", pendulum_state, "PendulumNoVel-v1"),
        "cartpole": ("ppo/CartPole-v1_1", cartpole_state, "CartPoleNoVel-v1"),
    }[case]
    return load_teacher(Differencing(agents / run, estimate), env)


def play_in_c(folder: Path, env: Any) -> float:
    """The mean return of a plain loop in which the compiled header acts."""
    source, library = folder / "shim.c", folder.resolve() / "shim.so"
    source.write_text(SHIM)
    flags = ["-std=c99", "-O2", "-shared", "-fPIC"]
    compiler = find_compiler()
    assert compiler, "this benchmark needs a C compiler"
    subprocess.run([*compiler, *flags, source, "-o", library, "-lm"], check=True)
    policy, answer, total = ctypes.CDLL(str(library)), ctypes.c_double(), 0.0
    for seed in LOOP_SEEDS:
        (observation, _), ends = env.reset(seed=seed), [False]
        policy.reset()
        while not any(ends):
            if policy.step(np.asarray(observation, np.float32).ctypes, ctypes.byref(answer)):
                raise RuntimeError(f"the C refused {observation}")
            action = np.full(env.action_space.shape, answer.value, env.action_space.dtype)[()]
            observation, reward, *ends, _ = env.step(action)
            total += float(reward)
    return total / len(LOOP_SEEDS)


def compressed(case: str, seed: int, places: Places) -> Result:
    teacher, folder = teacher_of(case, places.agents, places.out), places.out / f"{case} {seed}"
    started = time.perf_counter()
    small = fuzzy_gym.compress(teacher, seed=seed)
    seconds = time.perf_counter() - started
    small.save_folder(folder, overwrite=True)
    with Task(teacher.env) as task, teacher.env.make() as env:
        returns = task.play(teacher, LOOP_SEEDS).returns.mean(), play_in_c(folder, env)
    report, policy = small.report, small.policy
    return {
        "Student": f"{report['method']} {report['components']}, {report['format']}",
        "Remembers": "; ".join(
            policy.core.observation_space.names()[policy.observation_space.size :]
        ),
        "Bytes": report["bytes"],
        "State bytes": report["state_bytes"],
        "Verdict": report["verdict"],
        "Teacher's return": f"{returns[0]:.4g}",
        "Return in C": f"{returns[1]:.4g}",
        "Seconds": round(seconds),
    }


class Servo(gym.Env):
    """A motor holds an unstable angle at a quadratic cost. Commands arrive `delay` steps late."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(-30, 30, (1,), np.float32)

    def __init__(self, delay: int = 0) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.angle, self.speed = self.np_random.uniform(-1, 1, 2)
        self.pending, self.time = [0.0] * self.delay, 0
        return np.array([self.angle, self.speed], np.float32), {}

    def step(self, action: np.ndarray) -> tuple:
        self.pending.append(min(max(float(action[0]), -30), 30))
        volts = self.pending.pop(0)
        self.speed += 0.05 * (volts + 4 * self.angle)
        self.angle += 0.05 * self.speed
        self.time += 1
        cost = self.angle**2 + 0.003 * volts**2
        return np.array([self.angle, self.speed], np.float32), -cost, False, self.time == 60, {}


def servo_pd(remembered: int) -> Policy:
    """The teacher, with gains of 0 on that many of its earlier actions."""
    space = from_gymnasium(Servo.observation_space)
    head = Continuous(from_gymnasium(Servo.action_space), scaled=False)
    table = Sloped(Numbers.of([[0.0]]), Numbers.of([[[*SERVO_GAINS, *[0.0] * remembered]]]))
    if not remembered:
        return Policy(space, Whole(2), table, head)
    memory = Memory(2, tuple(EarlierAction(0, lag + 1) for lag in range(remembered)))
    return Policy(space, Whole(2 + remembered), table, head, memory=memory)


def under_delay(seed: int, _: Places) -> Result:
    """Two copies of a PD controller are refined for as many steps. One may use memory."""
    policies = {"Teacher": servo_pd(0)}
    for name, remembered in (("Refined", 0), ("Refined with memory", DELAY)):
        agent = CompressedAgent(servo_pd(remembered), Servo(DELAY), seed=seed)
        policies[name] = agent.learn(REFINING_STEPS).policy
    with Task(Servo(DELAY)) as late, Task(Servo()) as prompt:
        played = {"Teacher without delay": prompt.play(servo_pd(0), LOOP_SEEDS)}
        played |= {name: late.play(policy, LOOP_SEEDS) for name, policy in policies.items()}
    return {name: f"{episodes.returns.mean():.3f}" for name, episodes in played.items()}


CASES = {name: partial(compressed, name) for name in ("pi", "cartpole", "lstm", "pendulum")}
BENCHMARKS = {
    "memory": Benchmark(CASES, [21], timed=True),
    "delay": Benchmark({"servo": under_delay}, [21]),
}
