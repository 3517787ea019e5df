"""The thesis's agents against a transcription of its equations, and against exact values."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.agents import CDRL, FCDRL, GFCDRL, FastFCDRL
from tests.agents.toys import Line, Recorder, Scripted

THESIS = [CDRL, FCDRL, GFCDRL, FastFCDRL]
ALWAYS_RANDOM = {"exploration_initial_eps": 1, "exploration_final_eps": 1}
CENTERS = np.array([[1, 1], [7, 2], [4, 4], [1, 6], [6, 7], [3, 8], [8, 5]]) / 8
ATOMS = np.linspace(-4, 6, 11)


class Noise(gym.Env):
    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        reward, draw = float(np.float32(self.np_random.uniform(-1, 1))), self.np_random.random()
        return self.np_random.random(2, np.float32), reward, draw < 0.1, draw > 0.9, {}


class Transcription:
    """Algorithms 1 to 4 with their errata, in the plainest NumPy."""

    def __init__(self, agent, m, table):
        self.agent, self.m, self.table = agent, m, table  # (centres, actions, atoms)

    def mu(self, x):
        distances = np.linalg.norm(x - CENTERS, axis=1)
        if self.agent is CDRL:
            return (distances == distances.min()).astype(float)
        return 1 / ((distances[:, None] / distances) ** (2 / (self.m - 1))).sum(axis=1)

    def rise(self, j, x):
        gaps = np.linalg.norm(CENTERS[:, None] - CENTERS, axis=-1)
        others = [k for k in range(len(CENTERS)) if k != j]
        nu = gaps[j, others] ** (-2 / (self.m - 1))
        units = (CENTERS[others] - CENTERS[j]) / gaps[j, others, None]
        quotients = (self.table[others] - self.table[j]) / gaps[j, others, None, None]
        gradient = np.einsum("k,kan,kd->and", nu, quotients, units)
        gradient = gradient @ np.linalg.pinv(np.einsum("k,kd,ke->de", nu, units, units))
        h = 2 * np.median(np.sort(gaps)[:, 1])
        return np.exp(-np.sum((x - CENTERS[j]) ** 2) / h**2) * gradient @ (x - CENTERS[j])

    def eta(self, x):
        rises = [self.rise(j, x) if self.agent is GFCDRL else 0 for j in range(len(CENTERS))]
        return sum(
            mu * (row + up) for mu, row, up in zip(self.mu(x), self.table, rises, strict=True)
        )

    def learn(self, x, action, reward, next_x, terminated, policy, gamma=0.8, alpha=0.9):
        eta = self.eta(next_x)
        following = eta[policy(next_x) if policy else np.argmax(eta @ ATOMS)].clip(0)
        returns = reward + gamma * (not terminated) * ATOMS
        target = np.clip(1 - abs(returns.clip(-4, 6) - ATOMS[:, None]), 0, 1) @ following
        mu = self.mu(x)
        steps = np.minimum(alpha * mu / (mu @ mu if self.agent is FastFCDRL else 1), 1)
        self.table[:, action] += steps[:, None] * (target / target.sum() - self.table[:, action])


@pytest.mark.filterwarnings("ignore:returns fall outside")
@pytest.mark.parametrize("policy", [None, lambda x: int(3 * x[0])], ids=["control", "evaluation"])
@pytest.mark.parametrize(
    ("agent", "m"), [(CDRL, None), (FCDRL, 1.5), (FCDRL, 1.75), (GFCDRL, 1.5), (FastFCDRL, 2)]
)
def test_the_kernels_follow_the_equations(agent, m, policy):
    env = Recorder(Noise())
    settings = {"centers": CENTERS, "feature_scale": [1, 1], "n_atoms": 11, "v_min": -4, "v_max": 6}
    settings |= {"gamma": 0.8, "learning_rate": 0.9, "evaluated_policy": policy}
    model = agent("TablePolicy", env, seed=0, **settings, **({"fuzzifier": m} if m else {}))
    parameters = model.get_parameters()
    start = np.random.default_rng(0).dirichlet(np.full(11, 0.3), (3, 7))  # so that nothing ties
    parameters["agent"]["state"] |= {"probabilities": start, "means": start @ ATOMS}
    model.set_parameters(parameters)
    model.learn(60)

    plain = Transcription(agent, m, start.transpose(1, 0, 2).copy())
    for step in env.steps:
        plain.learn(*step, policy)
    learned = model.get_parameters()["agent"]["state"]["probabilities"]
    assert_allclose(learned.transpose(1, 0, 2), plain.table, atol=1e-7)
    probe = np.array([0.3, 0.55], np.float32)
    assert_allclose(model.q_values(probe), plain.eta(probe) @ ATOMS, atol=1e-5)


def chain():
    return gym.make("ChainWalk-v0", n_states=4, slip=0.2, max_episode_steps=20)


def exact_q(env, gamma, policy=None):
    q = np.zeros((4, 2))
    for _ in range(300):
        values = q.max(axis=1) if policy is None else (policy * q).sum(axis=1)
        q = env.unwrapped.rewards + gamma * env.unwrapped.transitions @ values
    return q


@pytest.mark.parametrize("agent", [CDRL, FCDRL])
def test_q_learning_finds_the_chains_exact_values(agent):
    model = agent(
        "TablePolicy", chain(), gamma=0.7, learning_rate="lin_0.05", seed=0, **ALWAYS_RANDOM
    )
    assert_allclose(model.learn(20_000).q_values(np.arange(4)), exact_q(chain(), 0.7), atol=0.06)


def test_evaluation_finds_a_policys_exact_values_and_spread():
    env, gamma = chain().unwrapped, 0.7
    policy = np.array([[0.3, 0.7], [0.5, 0.5], [0.2, 0.8], [0.6, 0.4]])
    settings = {"gamma": gamma, "learning_rate": "lin_0.03", "evaluated_policy": policy}
    model = CDRL("TablePolicy", chain(), seed=0, **settings, **ALWAYS_RANDOM).learn(20_000)
    q, second_moment = exact_q(env, gamma, policy), np.zeros((4, 2))
    for _ in range(300):
        following = env.transitions @ (policy * second_moment).sum(axis=1)
        second_moment = 2 * env.rewards * q - env.rewards**2 + gamma**2 * following
    atoms, probabilities = model.return_distribution(np.arange(4))
    assert_allclose(probabilities @ atoms, q, atol=0.06)
    spread = np.sqrt(probabilities @ atoms**2 - (probabilities @ atoms) ** 2)
    assert_allclose(spread, np.sqrt(second_moment - q**2), atol=0.05)


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 3), (True, False, 1), (True, True, 1)]
)
def test_episode_ends(terminated, truncated, target):
    # States 0 and 2 are first taught the values 10 and 4; then 0 -> 1 -> 2 ends, and resets to 0.
    lessons = [(0, 10.0, True, False), (2, 0.0, False, False), (2, 4.0, True, False)]
    lessons += [(1, 10.0, False, False), (2, 1.0, terminated, truncated)]
    model = CDRL("TablePolicy", Scripted(0, lessons), gamma=0.5, learning_rate=1).learn(5)
    assert_allclose(model.q_values(np.arange(3))[:, 0], [10, target, 4], atol=1e-5)


@pytest.mark.parametrize("reward", [1e-9, -3.0, 1e9])
def test_the_support_grows_to_hold_any_return(reward):
    env = Scripted(0, [(0, reward, False, False)])
    model = CDRL("TablePolicy", env, gamma=0.95, learning_rate=1).learn(400)
    assert_allclose(model.q_values(0), 20 * reward, rtol=1e-3)


def test_undiscounted_returns_are_held_too():
    env = Scripted(0, [(1, -500.0, False, False), (2, 900.0, False, False), (0, 7.0, True, False)])
    model = CDRL("TablePolicy", env, gamma=1, learning_rate=1).learn(30)
    assert_allclose(model.q_values(np.arange(3))[:, 0], [407, 907, 7], rtol=1e-3)


def test_a_given_range_that_clips_says_so():
    env = Scripted(0, [(0, 1.0, False, False)])
    with pytest.warns(UserWarning, match="outside v_min=0.0 and v_max=10.0"):
        CDRL("TablePolicy", env, v_min=0, v_max=10, learning_rate=1).learn(50)


@pytest.mark.parametrize("agent", THESIS)
def test_units_change_nothing(agent):
    def values(unit, reward_unit):
        env = Line(unit, 0, reward_unit)
        model = agent("TablePolicy", env, n_clusters=6, seed=0).learn(1500)
        return model.q_values([env.observe(x) for x in np.linspace(0, 1, 9)]) / reward_unit

    assert_allclose(values(2.0**-20, 2.0**30), values(1, 1), rtol=1e-4)


@pytest.mark.parametrize(
    ("agent", "settings"),
    [(agent, {"n_clusters": 8}) for agent in THESIS]
    + [(CDRL, {"partition": kind, "learning_starts": 500}) for kind in ("uniform", "quantile")],
)
def test_each_agent_learns_and_its_distributions_are_true(agent, settings):
    model = agent("TablePolicy", Line(), gamma=0.9, seed=0, **settings).learn(3000)
    inside = np.array([Line().observe(x) for x in np.linspace(0.05, 0.95, 10)])
    assert model.predict(inside, deterministic=True)[0].tolist() == [1] * 10
    anywhere = np.array([Line().observe(x) for x in np.linspace(-1, 2, 60)]).reshape(6, 10, 2)
    atoms, probabilities = model.return_distribution(anywhere)
    assert probabilities.shape == (6, 10, 2, len(atoms))
    assert probabilities.min() >= 0
    assert_allclose(probabilities.sum(axis=-1), 1)
    assert_allclose(probabilities @ atoms, model.q_values(anywhere), atol=1e-5)


def test_slopes_that_pass_the_support_still_give_true_distributions():
    settings = {"centers": [[0, 7], [0.5, 7], [1, 7]], "n_atoms": 3, "v_min": 0, "v_max": 2}
    model = GFCDRL("TablePolicy", Line(), **settings)
    parameters = model.get_parameters()
    rising = np.tile(np.eye(3), (2, 1, 1))
    parameters["agent"]["state"] |= {"probabilities": rising, "means": rising @ np.arange(3.0)}
    model.set_parameters(parameters)
    atoms, probabilities = model.return_distribution([1.1, 7])
    assert model.q_values([1.1, 7]).min() > 2.1
    assert probabilities.min() >= 0
    assert_allclose(probabilities @ atoms, model.q_values([1.1, 7]), atol=1e-6)


@pytest.mark.parametrize(("corrected", "share"), [(True, 1), (False, 0.5)])
def test_the_correction_recovers_the_whole_slope(corrected, share):
    cross = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    settings = {"centers": cross, "n_atoms": 3, "v_min": -1, "v_max": 1}
    model = GFCDRL("TablePolicy", Line(), corrected_slopes=corrected, **settings)
    parameters = model.get_parameters()
    linear = np.tile(np.eye(3)[cross[:, 0] + 1], (2, 1, 1))
    parameters["agent"]["state"] |= {"probabilities": linear, "means": linear @ [-1.0, 0, 1]}
    model.set_parameters(parameters)
    assert_allclose(model.q_values([0.01, 0]), 0.01 * share, rtol=1e-3)


def test_a_steep_slope_needs_no_more_than_three_times_the_atoms():
    centers = [[0, 7], [1e-4, 7], [1, 7], [2, 7], [3, 7]]
    model = GFCDRL("TablePolicy", Line(), centers=centers, n_atoms=5, v_min=0, v_max=4)
    parameters = model.get_parameters()
    rising = np.tile(np.eye(5), (2, 1, 1))
    parameters["agent"]["state"] |= {"probabilities": rising, "means": rising @ np.arange(5.0)}
    model.set_parameters(parameters)
    atoms, probabilities = model.return_distribution([0.2, 7])
    assert len(atoms) == 15
    assert model.q_values([0.2, 7]).min() > 1000
    assert_allclose(probabilities @ atoms, model.q_values([0.2, 7]))


def test_uniform_bins_take_declared_bounds_or_else_samples():
    model = CDRL("TablePolicy", "FuzzySurface-v0", n_bins=4, learning_starts=0)
    assert_allclose(model.policy.partition.feature_edges, [[-0.5, 0, 0.5]] * 2)
    model = CDRL("TablePolicy", Line(), n_bins=4, learning_starts=300, seed=0).learn(300)
    position, constant = model.policy.partition.feature_edges
    assert_allclose(position, [0.25, 0.5, 0.75])
    assert len(constant) == 0


def test_a_run_shorter_than_the_warm_up_acts_and_later_completes_it(tmp_path):
    model = FCDRL("TablePolicy", Line(), n_clusters=40, learning_starts=600, seed=0).learn(10)
    assert 1 < model.policy.partition.n_cells < 40
    model.save(tmp_path / "early")
    resumed = FCDRL.load(tmp_path / "early", Line()).learn(590, reset_num_timesteps=False)
    assert resumed.policy.partition.n_cells == 40
    assert resumed.get_parameters()["agent"]["state"]["warm_up"] is None


def test_a_model_can_be_evaluated_but_must_be_given_again_to_resume(tmp_path):
    class Left:
        def predict(self, observation, deterministic):
            return np.array(0), None

    settings = {"gamma": 0.5, "learning_rate": 0.5, "evaluated_policy": Left()}
    env = gym.make("ChainWalk-v0")
    CDRL("TablePolicy", env, seed=0, **settings).learn(300).save(tmp_path / "left")
    assert_allclose(CDRL.load(tmp_path / "left").q_values(0)[0], 0.2, atol=1e-3)
    with pytest.raises(FuzzyGymError, match="pass it again"):
        CDRL.load(tmp_path / "left", env).learn(1)
    CDRL.load(tmp_path / "left", env, evaluated_policy=Left()).learn(1)


@pytest.mark.parametrize(
    ("agent", "settings", "cause"),
    [
        (FCDRL, {"fuzzifier": 1}, "fuzzifier must be greater than 1"),
        (FCDRL, {"n_cluster": 5}, "'n_cluster'. Did you mean 'n_clusters'"),
        (FCDRL, {"n_clusters": 2.5}, "n_clusters must be a whole number"),
        (FCDRL, {"n_clusters": 10**7}, "10,000,000 representatives are past the limit"),
        (FCDRL, {"gamma": 1.5}, "gamma must be"),
        (FCDRL, {"learning_rate": "fast"}, "learning_rate must be a number"),
        (FCDRL, {"learning_rate": 2}, "between 0 and 1"),
        (FCDRL, {"v_min": 0}, "both v_min and v_max"),
        (FCDRL, {"v_min": 1, "v_max": 1}, "less than v_max"),
        (FCDRL, {"centers": [[0, 0, 0]]}, "3 features and the observations 2"),
        (FCDRL, {"centers": [[0, 0], [0, 0], [1, 1]]}, "coincide"),
        (FCDRL, {"evaluated_policy": [0.5, 0.6]}, "sum to 1"),
        (FCDRL, {"seed": -1}, "seed"),
        (GFCDRL, {"n_clusters": 5000}, "at most 2,048"),
        (CDRL, {"partition": "hexagons"}, "one of auto, uniform"),
        (CDRL, {"partition": "discrete"}, "needs discrete observations"),
        (CDRL, {"partition": "quantile", "n_clusters": 5}, "n_clusters applies only"),
    ],
)
def test_bad_settings_are_refused_at_once(agent, settings, cause):
    with pytest.raises(FuzzyGymError, match=cause):
        agent("TablePolicy", Line(), **settings)


def test_more_clusters_than_states_is_an_error():
    with pytest.raises(FuzzyGymError, match="14 clusters to 4 distinct points"):
        FCDRL("TablePolicy", chain(), n_clusters=14, seed=0).learn(1400)


def test_a_huge_grid_is_refused_with_its_size_and_an_alternative():
    env = Line()
    env.observation_space = spaces.Box(0, 1, (20,))
    with pytest.raises(FuzzyGymError, match=f"{10**20:,} cells.*k-means"):
        CDRL("TablePolicy", env, n_bins=10)
    env.observation_space = spaces.Discrete(10**6)
    with pytest.raises(FuzzyGymError, match="1,000,000 cells"):
        FCDRL("TablePolicy", env)


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
@pytest.mark.parametrize("seed", [2, 3])
def test_states_that_differ_only_by_rounding_still_give_an_agent(seed):
    centers = CDRL("TablePolicy", Line(), seed=seed).learn(40).policy.partition.centers.values
    assert len(np.unique(centers, axis=0)) == len(centers) > 5
