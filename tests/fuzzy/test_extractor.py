import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO

from benchmarks.library import MEMBERSHIPS, trained_return
from fuzzy_gym import FuzzyGymError
from fuzzy_gym.fuzzy.extractor import MembershipExtractor


def test_units_and_shape_do_not_matter():
    units = np.array([[1e-3, 1], [1e4, 5]], np.float32)
    plain = MembershipExtractor(spaces.Box(-1, 1, (4,)), 8)
    converted = MembershipExtractor(spaces.Box(-units, units), 8)
    points = torch.linspace(-1, 1, 12).reshape(3, 4)
    torch.testing.assert_close(
        converted(points.reshape(3, 2, 2) * torch.tensor(units)), plain(points)
    )


def test_ppo_moves_the_representatives_and_saves_them(tmp_path):
    model = PPO(
        "MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=2, policy_kwargs=MEMBERSHIPS, seed=0
    )
    layer = model.policy.features_extractor.layer
    start = layer.centers.detach().clone()
    model.learn(64).save(tmp_path / "ppo")
    assert not torch.equal(layer.centers, start)
    loaded = PPO.load(tmp_path / "ppo", device="cpu").policy.features_extractor.layer
    assert torch.equal(loaded.centers, layer.centers)


@pytest.mark.slow
def test_ppo_learns_to_balance_the_pole():
    assert trained_return(MEMBERSHIPS, seed=0) > 195


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (spaces.Box(-np.inf, np.inf, (2,)), {}, "unbounded"),
        (spaces.Discrete(4), {}, "needs a Box"),
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), {}, "not an image"),
        (spaces.Box(0, 1, (2,)), {"observations": np.eye(3)}, "not rows of"),
    ],
)
def test_bad_input_names_its_cause(space, settings, message):
    with pytest.raises(FuzzyGymError, match=message):
        MembershipExtractor(space, **settings)
