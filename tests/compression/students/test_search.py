"""The search, the judge and the standings, and each family as the search meets it."""

import io
import time

import numpy as np
import pytest
from gymnasium import spaces
from rich.console import Console

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.certification.sequential import SequentialTest
from fuzzy_gym.compression import search
from fuzzy_gym.compression.candidates import Candidate, Trial
from fuzzy_gym.compression.clock import Clock
from fuzzy_gym.compression.progress import Progress
from fuzzy_gym.compression.selection import Leaderboard
from fuzzy_gym.compression.students.family import Offer
from fuzzy_gym.compression.students.ladder import Ladder
from fuzzy_gym.compression.students.networks import Networks
from fuzzy_gym.compression.students.polishing import Polishing
from fuzzy_gym.runtime.heads import student_head
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped
from fuzzy_gym.simulation.spaces import from_gymnasium
from tests.compression.students.benches import bench_for
from tests.compression.toys import Doors, Drift, Hazard, Lagging, Mimic, Switches, folds

pytestmark = pytest.mark.slow


def searched(act, env, **request):
    """The chosen trial, and all of them."""
    with bench_for(act, env, **request) as (bench, judge):
        searching = search_for(bench, judge)
        return searching.run(), searching.trials


def search_for(bench, judge):
    teacher, request = bench.workshop.teacher, bench.workshop.request
    return search.Search(judge._test_plan, teacher, request, Clock(600), Progress(0))


def gain(slope, format="float32"):
    """A candidate for `Drift`, where the best slope is -1.3."""
    observations, actions = map(from_gymnasium, (Drift.observation_space, Drift.action_space))
    table = Sloped(Numbers.of([[0.0]], format), Numbers.of([[[slope]]], format))
    return Candidate(
        "rules", 1, format, Policy(observations, Whole(1), table, student_head(actions))
    )


def steady(x):
    return -1.3 * x


def made_up(format, loss, accepted, flaws=()):
    return Trial(gain(-1, format), 100, 0.0, 1 - loss / 50, 0.0, loss, 0.1, loss, accepted, flaws)


def test_the_judge_measures_the_loss_in_tolerances_and_drops_the_hopeless_early():
    with bench_for(steady, Drift()) as (bench, judge):
        exact, near, far = (judge.judge(gain(slope)) for slope in (-1.3, -1.0, 0.0))
    assert [own.accepted for own in (exact, near, far)] == [True, False, False]
    assert abs(exact.loss) < 0.01
    # A pole at 0.3 leaves that much of the start, and raises the noise's variance by 0.09 / 0.91.
    expected = 0.09 / 0.91 * (1 / 3 + 39 * 0.1**2) / bench.workshop.tolerance
    assert near.loss == pytest.approx(expected, abs=3 * near.loss_error)
    assert far.episodes < 30 < exact.episodes


def test_the_smallest_accepted_stands_until_it_is_rejected():
    standings = Leaderboard(None)
    small, middle, large = trials = [
        made_up("float8", 3, False),
        made_up("float16", 0.6, True),
        made_up("float32", 0.1, True),
    ]
    for trial in trials:
        standings.add(trial)
    assert standings.choice() is middle
    assert (standings.wants(middle.nbytes - 1), standings.wants(middle.nbytes)) == (True, False)
    standings.reject(middle, 1)
    assert standings.choice() is large
    standings.reject(large, 1)
    assert standings.answer is None
    assert standings.wants(10**6)
    assert standings.choice() is not small


def test_a_flawed_student_gives_way_to_one_that_is_a_little_larger():
    standings, flawed = Leaderboard(None), made_up("float32", 0.1, True, ("chatters",))
    standings.add(flawed)
    assert [standings.wants(nbytes) for nbytes in (8, 11, 12)] == [True, True, False]


def test_under_a_byte_limit_the_best_is_chosen_not_the_smallest():
    standings = Leaderboard(8)
    for trial in made_up("float16", 0.6, True), (best := made_up("float32", 0.2, True)):
        standings.add(trial)
    assert standings.choice() is best


def test_any_family_can_be_added_and_the_cheapest_offer_goes_first(monkeypatch):
    def family(*candidates):
        class Listed:
            def __init__(self, bench):
                self.standings = bench.standings

            def offer(self):
                for own in candidates:
                    if not self.standings.trial_of(own) and self.standings.wants(own.policy.nbytes):
                        return Offer("a gain", own.policy.nbytes, lambda own=own: iter([own]))
                return None

        return ("rules",), Listed

    poor, good, wasteful = gain(-0.5, "float8"), gain(-1.3, "float16"), gain(-1.3, "float32")
    monkeypatch.setattr(search, "FAMILIES", [family(good), family(poor, wasteful)])
    with bench_for(steady, Drift()) as (bench, judge):
        searching = search_for(bench, judge)
        first = searching.run()
        assert [trial.candidate for trial in searching.trials] == [poor, good]
        assert first.candidate is good
        test = SequentialTest(judge._test_plan, good.policy, "certificate")
        test.run(deadline=0)
        searching.reject(first, test)
        assert searching.run().candidate is wasteful


def test_a_slow_machine_finds_the_same_student(monkeypatch):
    env = Mimic(lambda x: [abs(x[0])], 1)
    quick, trials = searched(env.best, env, method="rules")
    monkeypatch.setattr(time, "time", lambda now=time.time: 10 * now())
    slow, again = searched(env.best, env, method="rules")
    assert [own.mean_return for own in again] == [own.mean_return for own in trials]
    assert slow.candidate.components == quick.candidate.components == 2


def test_refinement_is_offered_for_a_near_miss_and_mends_it():
    with bench_for(steady, Drift()) as (bench, judge):
        polishing = Polishing(bench)
        bench.standings.add(start := judge.judge(gain(-0.9)))
        *_, refined = polishing.offer().make()
        assert refined.refined
        assert refined.policy.nbytes == start.nbytes
        assert refined.policy.table.slopes.values.item() == pytest.approx(-1.3, abs=0.15)
        bench.standings.add(judge.judge(gain(-1.3, "float16")))
        assert polishing.offer() is None


def test_auto_finds_a_network_that_leaves_out_features_which_do_not_matter():
    env = Mimic(folds, 24)
    chosen, trials = searched(env.best, env)
    policy, probes = chosen.candidate.policy, np.random.default_rng(0).uniform(-1, 1, (200, 24))
    assert chosen.accepted
    assert policy.is_network
    assert {0, 1, 2} <= set(policy.positions) < set(range(24))
    assert np.mean((policy.act(probes) - [folds(x) for x in probes]) ** 2) < 0.02
    assert max(trial.nbytes for trial in trials) < 2 * chosen.nbytes


def test_a_network_has_the_units_that_were_asked_for():
    env = Mimic(folds, 3)
    chosen, _ = searched(env.best, env, method="network", components=7)
    assert chosen.accepted
    assert chosen.candidate.policy.layers.widths == (3, 7)


@pytest.mark.parametrize("integer", [False, True])
def test_a_network_fills_a_byte_limit_and_keeps_to_it(integer):
    env = Mimic(folds, 3)
    with bench_for(env.best, env, max_bytes=38, integer=integer) as (bench, _):
        assert 25 < next(Ladder(bench, Networks).offer().make()).policy.nbytes <= 38


@pytest.mark.parametrize("method", ["rules", "network", "table"])
def test_every_candidate_is_judged_in_integers(method):
    env = Mimic(lambda x: [1.5 * abs(x[0])], 1, unit=1e-3)
    chosen, trials = searched(env.best, env, method=method, integer=True)
    assert chosen.accepted
    assert all(trial.candidate.policy.is_integer for trial in trials)


def test_a_method_without_an_integer_form_is_refused():
    with pytest.raises(FuzzyGymError, match="dct has no integer form"):
        searched(steady, Drift(), method="dct", integer=True)


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([5] * 6), spaces.MultiBinary(13)])
def test_each_dimension_of_a_discrete_action_is_chosen_apart(space):
    env = Switches(space)
    chosen, _ = searched(env.best, env, method="rules", components=1)
    probes = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    assert np.mean(chosen.candidate.policy.act(probes) == [env.best(x) for x in probes]) > 0.93


def test_discrete_states_get_a_table_first():
    chosen, trials = searched(Doors.best, Doors())
    assert trials[0].candidate.tabulation is not None
    assert chosen.candidate.policy.act(np.arange(10.0, 16)[:, None]).tolist() == [5, 7, 6, 6, 5, 7]


def test_a_teacher_with_a_state_is_never_tabulated():
    with pytest.raises(FuzzyGymError, match="keeps a state"):
        searched(Lagging(), Drift(), method="table")


def test_a_rare_ruin_that_the_judge_meets_is_learned():
    chosen, _ = searched(Hazard.best, Hazard(), method="rules", rollouts=4)
    flagged = np.column_stack([np.linspace(-1, 1, 9), np.ones(9)])
    assert chosen.accepted
    assert chosen.candidate.policy.act(flagged).tolist() == [2] * 9


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_has_a_bar_only_on_a_terminal(is_terminal):
    console = Console(file=io.StringIO(), force_terminal=is_terminal, width=100, _environ={})
    progress, trial = Progress(1, console), made_up("float16", 0.6, True)
    with progress.searching(Clock(100)):
        progress.show("trying [bold]", trial)
        progress.say(str(trial))
    text = console.file.getvalue()
    if is_terminal:
        assert "s of at most 75: trying [bold]" in text
        assert "Best so far: rules 1, float16, 4 bytes, within tolerance" in text
    else:
        assert text == f"{trial}\n"
