"""Runs in a user's own environment, whose modules only the user may have imported."""

import shlex
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from fuzzy_gym.cli.main import main
from fuzzy_gym.simulation.environment import recipe

MOTOR = """
import gymnasium as gym
from tests.agents.toys import Line

class Servo(Line):
    def __init__(self):
        super().__init__()

gym.register("Servo-v0", Servo)
"""
SHAPING = """
from shutil import copy
import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnvWrapper

class Flat(gym.RewardWrapper):
    def __init__(self, env, pay):
        super().__init__(env)
        self.pay = pay

    def reward(self, reward):
        return self.pay

class Doubled(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, *rest = self.venv.step_wait()
        return observations, 2 * rewards, *rest
"""
WRAPPED = """
default:
  n_timesteps: 50
  env_wrapper: [{shaping.Flat: {pay: 3}}, {gymnasium.wrappers.TimeLimit: {max_episode_steps: 1}}]
  vec_env_wrapper: shaping.Doubled
  frame_stack: 2
"""
QUICK = ["--no-render", "-n", "40"]


def as_in_a_new_process():
    gym.registry.pop("Servo-v0", None)
    for module in ("motor", "shaping"):
        sys.modules.pop(module, None)
        recipe._named_modules.discard(module)


@pytest.fixture(autouse=True)
def in_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name, text in {"motor.py": MOTOR, "shaping.py": SHAPING, "wrapped.yml": WRAPPED}.items():
        Path(name).write_text(text)
    yield
    as_in_a_new_process()


def train(algo, *flags):
    assert main(["train", "--algo", algo, "--env", "motor:Servo-v0", "-n", "40", *flags]) == 0
    as_in_a_new_process()
    return f"logs/{algo}/Servo-v0_1"


def suggested(command, capsys):
    assert main(command) == 2
    return shlex.split(capsys.readouterr().err.rpartition("Run: fuzzy-gym ")[2])


@pytest.mark.parametrize(
    ("algo", "command"),
    [
        ("cdrl", ["enjoy", "RUN", "-n", "40"]),
        ("cdrl", ["evaluate", "RUN", "--episodes", "2"]),
        ("cdrl", ["train", "-i", "RUN", "-n", "5"]),
        ("a2c", ["enjoy", "RUN", *QUICK]),
    ],
)
def test_the_message_gives_the_command_to_paste(algo, command, capsys, monkeypatch):
    run = train(algo)
    command = [run if word == "RUN" else word for word in command]
    pasted = suggested(command, capsys)
    assert "motor" not in sys.modules
    assert pasted == [*command, "--env", "motor:Servo-v0"]
    assert main(pasted) == 0
    as_in_a_new_process()
    monkeypatch.setenv("FUZZY_GYM_PACKAGES", "motor")
    assert main(command) == 0


def test_wrappers_of_the_users_are_played_once_their_module_is_named(capsys):
    run = train("cdrl", "-conf", "wrapped.yml")
    pasted = suggested(["enjoy", run, "--env", "motor:Servo-v0", *QUICK], capsys)
    assert "shaping" not in sys.modules
    assert pasted[-2:] == ["--gym-packages", "shaping"]
    assert main(pasted) == 0
    assert "40 Episodes\nMean reward: 6.00 +/- 0.00" in capsys.readouterr().out
    config = Path(run, "Servo-v0/config.yml")
    config.write_text(config.read_text().replace("shaping.Flat", "shaping.copy"))
    assert main(pasted) == 2
    assert "is not a wrapper" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        "normalize: !!python/object/apply:os.mkdir [ran]",
        "normalize: \"__import__('os').mkdir('ran')\"",
        "env_wrapper: shaping.Flat",
    ],
)
def test_no_code_in_a_run_of_our_agents_is_run(settings):
    run = train("cdrl", "--eval-freq", "20", "--eval-episodes", "1")
    for name in ("config.yml", "args.yml"):
        Path(run, "Servo-v0", name).write_text(settings)
    shutil.copytree(run, "logs/ppo/Servo-v0_1")
    for where in ([run], ["--algo", "cdrl"], ["logs/ppo/Servo-v0_1"], ["--algo", "ppo"]):
        for more in ([], ["--load-best"]):
            assert main(["enjoy", *where, "--env", "motor:Servo-v0", *QUICK, *more]) == 0
    assert not Path("ran").exists()
    assert "shaping" not in sys.modules
