import numpy as np
import pytest
from scipy import linalg, stats

from fuzzy_gym.policy_gradient import Critic, Gaussian, Network, Rules, Transitions, natural_step
from fuzzy_gym.policy_gradient.gaussian import gaussian_kl


def draw(kind, rng):
    def normal(*shapes):
        return tuple(rng.normal(size=shape) for shape in shapes)

    return {
        "linear": Network(normal((2, 4))),
        "deep": Network(normal((5, 4), (4, 6), (2, 5))),
        "bypass": Network(normal((5, 4), (4, 6), (2, 8)), bypass=True),
        "rules": Rules.of(*normal((4, 2), (4, 2, 3), (4, 3), 3), fuzzifier=1.5),
    }[kind]


def batch(rng, n=2000):
    features, noise = rng.normal(size=(n, 3)), rng.normal(size=(n, 2))
    return features, noise, noise[:, 0] * features[:, 1] + noise[:, 1] + rng.normal(size=n)


every_kind = pytest.mark.parametrize("kind", ["linear", "deep", "bypass", "rules"])


@every_kind
def test_blocks_give_the_gradient_of_finite_differences(kind):
    rng = np.random.default_rng(0)
    mean, (features, deltas, _) = draw(kind, rng), batch(rng, 20)
    for index, block in enumerate(mean.blocks(features, deltas, np.ones(2))):
        gradient = block.deltas.T @ np.c_[block.inputs, np.ones(20)]
        for entry in np.ndindex(mean.matrices[index].shape):
            changes = [np.zeros_like(matrix) for matrix in mean.matrices]
            changes[index][entry] = 1e-6
            rise = mean.moved(changes)(features) - mean.moved(changes, -1)(features)
            assert gradient[entry] == pytest.approx(np.sum(rise * deltas) / 2e-6, abs=1e-5)


def test_the_kl_matches_numerical_integration():
    old, new = stats.norm(0.3, 0.5), stats.norm(-0.2, 0.8)
    expected = old.expect(lambda x: old.logpdf(x) - new.logpdf(x))
    found = gaussian_kl(np.array([[0.3]]), np.array([0.5]), np.array([[-0.2]]), np.array([0.8]))
    assert found == pytest.approx(expected)


@every_kind
def test_a_step_has_the_kl_asked_for_and_favours_the_better_actions(kind):
    rng = np.random.default_rng(0)
    old, (features, noise, advantages) = Gaussian(draw(kind, rng), np.array([0.1, 2])), batch(rng)
    new = natural_step(old, features, noise, advantages, kl=0.02)
    actions = old.mean(features) + old.deviation * noise
    before, after = (
        stats.norm(policy.mean(features), policy.deviation).logpdf(actions).sum(1)
        for policy in (old, new)
    )
    reached = gaussian_kl(old.mean(features), old.deviation, new.mean(features), new.deviation)
    assert reached == pytest.approx(0.02, rel=0.05)
    assert np.corrcoef(after - before, advantages)[0, 1] > 0.4


def test_a_linear_policy_steps_along_the_inverse_of_its_whole_fisher_matrix():
    rng = np.random.default_rng(0)
    features, noise, advantages = batch(rng, 50_000)
    features = features @ rng.normal(size=(3, 3)) + 4
    old = Gaussian(draw("linear", rng), np.array([0.1, 2]))
    inputs = np.c_[features, np.ones(len(features))]
    gradient = (noise / old.deviation).T * (advantages - advantages.mean()) @ inputs
    fisher = np.kron(np.diag(old.deviation**-2), inputs.T @ inputs)
    expected = np.linalg.solve(fisher, gradient.ravel())
    new = natural_step(old, features, noise, advantages, kl=0.01, damping=1e-9)
    found = (new.mean.matrices[0] - old.mean.matrices[0]).ravel()
    cosine = found @ fisher @ expected
    assert cosine / np.sqrt((found @ fisher @ found) * (expected @ fisher @ expected)) > 0.999


def test_a_step_does_not_depend_on_the_units_of_features_actions_or_rewards():
    rng = np.random.default_rng(0)
    (hidden, output), (features, noise, advantages) = rng.normal(size=(2, 2, 6)), batch(rng)
    hidden, unit, origin, force = hidden[:, :4], np.array([1e-3, 1, 1e4]), 50.0, np.array([1e3, 1])

    def converted(matrix):
        slopes = matrix[:, -4:-1] / unit
        return np.c_[matrix[:, :-4], slopes, matrix[:, -1] - origin * slopes.sum(1)]

    plain = Gaussian(Network((hidden, output), True), np.ones(2))
    other = Gaussian(Network((converted(hidden), force[:, None] * converted(output)), True), force)
    plain = natural_step(plain, features, noise, advantages, kl=0.05)
    other = natural_step(other, origin + unit * features, noise, 1e5 * advantages + 7, kl=0.05)
    found = other.mean(origin + unit * features) / force
    np.testing.assert_allclose(found, plain.mean(features), atol=1e-6)


def test_the_pull_draws_back_only_means_that_are_past_a_limit():
    rng = np.random.default_rng(0)
    features, noise, _ = batch(rng, 20_000)
    old = Gaussian(Network((np.c_[np.zeros((2, 3)), [9, 0.5]],)), np.ones(2))
    options = {"kl": 0.02, "limits": np.array([[-1.0, -1], [1, 1]]), "pull": 0.3}
    new = natural_step(old, features, noise, rng.normal(size=20_000), **options)
    # The whole KL, which is half of the squared move, goes to the first.
    assert new.mean.matrices[0][:, -1] == pytest.approx([9 - 0.2, 0.5], abs=0.02)


def test_constant_features_dead_units_and_equal_advantages_move_nothing():
    rng = np.random.default_rng(0)
    features, noise, advantages = batch(rng)
    features[:, 2] = 0.1
    dead = np.c_[np.zeros((2, 3)), -np.ones(2)]
    old = Gaussian(Network((dead, np.ones((2, 6))), bypass=True), np.ones(2))
    hidden, output = natural_step(old, features, noise, advantages, kl=0.01).mean.matrices
    assert np.array_equal(hidden, dead)
    assert (output != 1).any(axis=0).tolist() == [False, False, True, True, False, True]
    assert natural_step(old, features, noise, np.full(len(noise), 0.1), kl=0.01) is old


@pytest.mark.parametrize("hidden", [(), (4,)])
def test_learning_from_nothing_reaches_the_riccati_gains(hidden):
    rng, discount, effort = np.random.default_rng(0), 0.95, 0.1
    a, b = np.array([[1, 0.2], [0, 0.9]]), np.array([[0], [0.3]])
    cost = linalg.solve_discrete_are(discount**0.5 * a, discount**0.5 * b, np.eye(2), effort)
    gains = -discount * np.linalg.solve(effort + discount * b.T @ cost @ b, b.T @ cost @ a)
    policy = Gaussian(Network.initial(2, hidden, 1, rng), np.ones(1))
    critic = Critic(rng.normal(size=(500, 2)), rng, discount=discount, n_units=30, memory=0.5)
    for kl in np.geomspace(0.2, 0.001, 40):
        states, noise = np.zeros((100, 16, 2)), rng.normal(size=(100, 15, 1))
        states[:, 0], actions = rng.normal(size=(100, 2)), np.zeros_like(noise)
        for t in range(15):
            actions[:, t] = policy.mean(states[:, t]) + policy.deviation * noise[:, t]
            states[:, t + 1] = states[:, t] @ a.T + actions[:, t] @ b.T
        features, after = states[:, :-1].reshape(-1, 2), states[:, 1:].reshape(-1, 2)
        rewards = -(features**2).sum(1) - effort * actions.ravel() ** 2
        steps = Transitions(
            features, rewards, after, np.zeros(1500, bool), np.arange(1500) % 15 == 14
        )
        critic.update(steps)
        advantages = critic.advantages(steps, 0.5)
        policy = natural_step(policy, features, noise.reshape(-1, 1), advantages, kl=kl)
    best = states[:, 0] @ gains.T
    assert np.std(policy.mean(states[:, 0]) - best) < 0.1 * best.std()
    assert policy.deviation < 0.7  # noise only costs here
