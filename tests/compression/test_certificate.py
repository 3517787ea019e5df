import numpy as np
import pytest

from fuzzy_gym.compression.certificate import Terms, certify, lower_confidence_bound
from fuzzy_gym.tasks.episodes import Episodes

TERMS = Terms(tolerance=0.02, cap=1.0)


def episodes(returns, starts):
    n, nothing = len(returns), np.empty(0, int)
    ends = np.tile(starts[:, None, None], (1, 2, 1))
    return Episodes(np.arange(n), returns, np.ones(n, int), ends, *[nothing] * 4)


def run(draw, rng, terms=TERMS, same_start=False, **options):
    def play_pairs(n):
        starts = np.zeros(n) if same_start else rng.random(n)
        return episodes(np.zeros(n), starts), episodes(draw(rng, n), starts)

    return certify(play_pairs, terms, **options)


@pytest.mark.parametrize(("n", "expected"), [(100, -0.0421), (1000, -0.0043)])
def test_the_bound_with_no_differences(n, expected):
    assert lower_confidence_bound(np.zeros(n), 1, 0.05) == pytest.approx(expected, abs=5e-5)
    assert lower_confidence_bound(np.zeros(n), 1e6, 0.05) == pytest.approx(1e6 * expected, abs=50)


def test_the_bound_is_where_a_plain_product_reaches_one_over_delta():
    differences = np.random.default_rng(0).normal(0, 2, 40)
    x, m = np.maximum(differences, -3) + 3, lower_confidence_bound(differences, 3, 0.05) + 3
    bets = (1, 0.9, 0.7, 0.5, 0.3, 0.15, 0.07, 0.03)
    assert np.mean([np.prod(1 - bet + bet * x / m) for bet in bets]) == pytest.approx(20)
    assert lower_confidence_bound(np.full(5, -9.0), 3, 0.05) == -3


def crashes(rate):
    return lambda rng, n: np.where(rng.random(n) < rate, -1.0, rng.uniform(-0.01, 0.01, n))


@pytest.mark.parametrize(
    ("draw", "mean"), [(crashes(0.01), -0.01), (lambda rng, n: rng.uniform(-1, 0.8, n), -0.1)]
)
def test_the_bound_covers_the_true_mean(draw, mean):
    rng = np.random.default_rng(0)
    misses = sum(lower_confidence_bound(draw(rng, 100), 1, 0.05) > mean for _ in range(400))
    assert misses <= 0.05 * 400


def test_stopping_early_keeps_every_claim_under_rare_crashes():
    rng, rate = np.random.default_rng(1), 0.0201  # just past the tolerance
    terms = Terms(tolerance=0.02, cap=1.0, confidence=0.8, max_episodes=600)
    results = [run(crashes(rate), rng, terms) for _ in range(100)]
    wrong = [
        one.verdict == "pass" or one.upper_bound < -rate or one.much_worse_bound < rate
        for one in results
    ]
    assert np.mean(wrong) <= 0.2


@pytest.mark.parametrize(("loss", "verdict"), [(0, "pass"), (0.02, "inconclusive"), (0.2, "fail")])
def test_verdicts(loss, verdict):
    result = run(lambda rng, n: rng.normal(-loss, 0.05, n), np.random.default_rng(0))
    assert result.verdict == verdict
    assert (result.episodes == 2000) == (verdict == "inconclusive")
    assert result.worst[0]["student"] == min(result.student_returns)
    assert result.sentences()[0].startswith(verdict.upper())


def test_running_out_of_time_is_inconclusive():
    result = run(crashes(0), np.random.default_rng(0), deadline=0)
    assert (result.verdict, result.episodes) == ("inconclusive", 100)


@pytest.mark.parametrize(("loss", "verdict"), [(0.02, "pass"), (0.021, "fail")])
def test_one_start_is_compared_exactly(loss, verdict):
    result = run(lambda _, n: np.full(n, -loss), np.random.default_rng(0), same_start=True)
    assert (result.verdict, result.exact, result.lower_bound) == (verdict, True, -loss)
    assert "that one start" in result.sentences()[1]


def test_a_rare_accident_is_not_mistaken_for_determinism():
    calls = iter(range(100))

    def draw(_, n):
        return -1.0 * (np.arange(n) == 0) * (next(calls) == 7)

    assert not run(draw, np.random.default_rng(0), same_start=True).exact
