"""Hyperparameter files as people type them."""

import math
from pathlib import Path

import gymnasium as gym
import pytest
import rl_zoo3
import yaml
from stable_baselines3 import A2C

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.agents import ALGORITHMS, load_agent
from fuzzy_gym.cli.main import main
from fuzzy_gym.runtime.model_paths import find_model
from fuzzy_gym.zoo import config, registry
from tests.agents.toys import Line

HEAD = "Rig-v0:\n  policy: MlpPolicy\n  n_timesteps: 0200\n"


class Rig(Line):
    def __init__(self, limit=1.0, noisy=False, label="", mode: bool | str = False):
        super().__init__()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(gym.registry, "Rig-v0", gym.envs.registration.EnvSpec("Rig-v0", Rig))
    registry.register()


def entry(typed, algo="ppo"):
    Path("mine.yml").write_text(typed)
    return config.hyperparameters(algo, "Rig-v0", Path("mine.yml"), {})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ('use_sde: "false"', False),
        ("use_sde: 'True'", True),
        ('batch_size: "64"', 64),
        ("target_kl: None", None),
        ("learning_rate: lin_1e-3", "lin_1e-3"),
        ('normalize: "false"', False),
        ('normalize: "False"', False),
        ("normalize: {}", True),
        ('normalize: "dict(clip_obs=np.inf)"', {"clip_obs": math.inf}),
        ('normalize: "dict(clip_obs=2 * 5)"', "dict(clip_obs=2 * 5)"),
        ('normalize: {norm_obs: "false"}', {"norm_obs": False}),
        ('policy_kwargs: {ortho_init: "no"}', {"ortho_init": False}),
        ("env_kwargs: {limit: .inf}", {"limit": math.inf}),
        ('env_kwargs: {limit: "1e-3", noisy: "false"}', {"limit": 0.001, "noisy": False}),
        ('env_kwargs: {label: "0200", mode: auto}', {"label": "0200", "mode": "auto"}),
        ('env_kwargs: {max_episode_steps: "9"}', {"max_episode_steps": 9}),
        (
            'env_wrapper: {sb3_contrib.common.wrappers.TimeFeatureWrapper: {test_mode: "false"}}',
            {"sb3_contrib.common.wrappers.TimeFeatureWrapper": {"test_mode": False}},
        ),
    ],
)
def test_the_value_that_was_meant(typed, meant):
    found = entry(f"{HEAD}  {typed}\n")
    assert found["n_timesteps"] == 200
    assert repr(found[typed.partition(":")[0]]) == repr(meant)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("  use_sde: flase", "true or false"),
        ("  gama: 0.9", "Did you mean 'gamma'"),
        ("  n_envs: 2.5", "whole number"),
        ("  normalize: maybe", "true or false"),
        ("  normalize: {clip: 5}", "'clip'"),
        ("  env_kwargs: {noisy: sometimes}", "noisy must be true or false"),
        ("  env_kwargs: {limt: 3}", "'limt'"),
        ("  env_wrapper: gymnasium.wrappers.ClipActions", "has no ClipActions"),
        ("  env_wrapper: ClipAction", "with its module"),
        ("  env_wrapper: [{gymnasium.wrappers.TimeLimit: {steps: 3}}]", "'steps'"),
        ("  env_wrapper: [{gymnasium.wrappers.TimeLimit: null, steps: 3}]", "indent"),
        ("gamma: 0.9", "indent gamma"),
    ],
)
def test_or_a_message_that_names_the_line(typed, cause):
    with pytest.raises(FuzzyGymError, match=f"mine.yml, line 4: .*{cause}"):
        entry(f"{HEAD}{typed}\n")


def test_our_own_settings_are_named_by_line_too():
    typed = 'default:\n  n_timesteps: 5\n  corrected_slopes: "false"\n'
    assert entry(typed, "gfcdrl")["corrected_slopes"] is False
    with pytest.raises(FuzzyGymError, match="line 4: gamma must be"):
        entry(typed + "  gamma: 99\n", "gfcdrl")


@pytest.mark.parametrize("name", ["Rig_v0", "rig-v0", "Rig v0", "Rig", "Rig\N{EN DASH}v0"])
def test_a_misspelt_entry_does_not_fall_to_the_default(name):
    with pytest.raises(FuzzyGymError, match=r"line 4: .* write it as 'Rig-v0'"):
        entry(HEAD.replace("Rig-v0", "default") + HEAD.replace("Rig-v0", name))


def test_an_entry_may_have_its_module_and_a_near_miss_is_pointed_out(capsys):
    default = "default: {policy: MlpPolicy, n_timesteps: 1}\n"
    assert entry(f"{default}motor:{HEAD}")["n_timesteps"] == 200
    assert entry(default + HEAD.replace("v0", "v1"))["n_timesteps"] == 1
    assert "line 2: Rig-v1 is not Rig-v0, so default is used" in capsys.readouterr().out


@pytest.mark.parametrize(
    "algo",
    [
        pytest.param(name, marks=() if name == "ppo" else pytest.mark.slow)
        for name in rl_zoo3.ALGOS
        if name not in ALGORITHMS
    ],
)
def test_the_zoos_own_files_mean_what_they_do_to_the_zoo(algo):
    path = config.default_config(algo)
    entries = yaml.safe_load(path.read_text())
    entries["FuzzySurface-v0"] = entries["default"]
    for env_id in entries.keys() & gym.registry.keys():
        expected = entries[env_id]
        if "ae.wrapper" in str(expected):  # from a package that the zoo does not install
            continue
        if isinstance(expected.get("normalize"), str):
            expected = expected | {"normalize": eval(expected["normalize"])}
        assert config.hyperparameters(algo, env_id, path, {}) == expected


def test_infinities_reach_training_and_enjoy(capsys):
    limits = '  env_kwargs: {limit: .inf}\n  normalize: "dict(clip_obs=np.inf)"\n'
    Path("mine.yml").write_text(HEAD.replace("0200", "010") + limits)
    where = ["--algo", "a2c", "--env", "Rig-v0"]
    assert main(["train", *where, "-conf", "mine.yml"]) == 0
    assert A2C.load(find_model("logs/a2c/Rig-v0_1").file).num_timesteps == 10
    assert main(["enjoy", *where, "--no-render", "-n", "3"]) == 0
    assert "with params: {'clip_obs': inf}" in capsys.readouterr().out
    tabular = ["--algo", "cdrl", "-params", "policy:'TablePolicy'"]
    assert main(["train", *where, "-conf", "mine.yml", *tabular]) == 0
    assert load_agent("logs/cdrl/Rig-v0_1").recipe.kwargs == {"limit": math.inf}
