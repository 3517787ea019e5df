import numpy as np
import pytest
import torch
from scipy import stats
from stable_baselines3 import PPO, SAC

from fuzzy_gym.compression.tabulation import tabulate
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.options import GridOptions
from tests.compression.toys import Aim

# Only two opposite corners are ever visited.
CORNERS = np.array([[-0.5, -0.5]] * 30 + [[0.5, 0.5]] * 10, np.float32)


def test_unvisited_cells_are_asked_of_the_teacher():
    table = tabulate(load_teacher(Aim().best, Aim), CORNERS, GridOptions(n_bins=2))
    assert table.visits.tolist() == [30, 0, 0, 10]
    actions, _ = table.pruned().predict([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    np.testing.assert_allclose(actions.ravel(), [4, 3, 7, 6], atol=1e-6)


def test_the_papers_recipe_acts_uniformly_where_it_never_went():
    options = GridOptions(recipe="paper", n_bins=2, action_bins=2)
    table = tabulate(load_teacher(Aim().best, Aim), CORNERS, options)
    assert table.head.edges.values.tolist() == [[0, 5, 10]]
    assert table.pruned_rows.tolist() == [[1, 0], [0.5, 0.5], [0.5, 0.5], [0, 1]]
    assert table.projected("dft", 100).table.shape == (4, 2)


def test_pruned_cells_leave_the_file():
    diagonal = np.tile(np.linspace(-1, 1, 400, dtype=np.float32)[:, None], 2)
    table = tabulate(load_teacher(Aim().best, Aim), diagonal, GridOptions(n_bins=20, min_visits=1))
    # 38 edges, 20 rows and a default with 20 indices, and the action's two bounds.
    assert table.pruned("float16").nbytes == 2 * 38 + 2 * 21 + 2 * 20 + 2
    assert table.pruned().predict([-1, 1])[0] == 5


def test_the_actors_rows_are_its_gaussians_mass():
    model = PPO("MlpPolicy", Aim(), seed=0)
    with torch.no_grad():
        model.policy.action_net.weight.zero_()
        model.policy.action_net.bias.fill_(4.0)
    options = GridOptions(target="actor", n_bins=2, action_bins=4)
    expected = np.diff(stats.norm.cdf([-np.inf, 2.5, 5, 7.5, np.inf], loc=4))
    rows = tabulate(load_teacher(model), CORNERS, options).rows
    np.testing.assert_allclose(rows, np.tile(expected, (4, 1)), atol=1e-6)


def test_the_critics_rows_are_its_boltzmann_policy():
    model = SAC("MlpPolicy", Aim(), seed=0, buffer_size=1, policy_kwargs={"net_arch": [8]})
    options = GridOptions(target="critic", n_bins=2, action_bins=2, temperature=0.1)
    with torch.no_grad():
        both = model.critic(torch.full((2, 2), -0.5), torch.tensor([[-0.5], [0.5]]))
    expected = torch.softmax(torch.minimum(*both).ravel() / 0.1, 0)
    rows = tabulate(load_teacher(model), CORNERS, options).rows
    assert rows[0] == pytest.approx(expected.numpy(), abs=1e-5)
