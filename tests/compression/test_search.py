"""The search, the evaluator and the leaderboard, and each family as the search meets it."""

import time
from contextlib import contextmanager

import numpy as np
import pytest
from gymnasium import spaces

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.certification.sequential import SequentialTest
from fuzzy_gym.compression import search
from fuzzy_gym.compression.candidates import Candidate, CandidateEvaluator, Trial
from fuzzy_gym.compression.clock import Clock
from fuzzy_gym.compression.leaderboard import Leaderboard
from fuzzy_gym.compression.progress import Progress
from fuzzy_gym.compression.students.family import Proposal, SearchContext
from fuzzy_gym.compression.students.fine_tuning import FineTuning
from fuzzy_gym.compression.students.networks import Networks
from fuzzy_gym.compression.students.size_search import SizeSearch
from fuzzy_gym.options import SearchOptions
from fuzzy_gym.runtime.heads import student_head
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped
from fuzzy_gym.simulation.environment.spaces import from_gymnasium
from tests.compression.students.helpers import context_for, plan_for
from tests.compression.toys import Doors, Drift, Hazard, Lagging, Mimic, Switches, folds


@contextmanager
def search_for(act, env, rollouts=64, **options):
    """Yields the search and its test plan."""
    options = SearchOptions(**options)
    with plan_for(act, env, rollouts) as (test_plan, teacher):
        yield search.Search(test_plan, teacher, options, Clock(600), Progress(0)), test_plan


def searched(act, env, **options):
    """The chosen trial, and all of them."""
    with search_for(act, env, **options) as (searching, _):
        return searching.run(), searching.trials


def reject(searching, test_plan, trial):
    test = SequentialTest(test_plan, trial.candidate.policy, "certificate")
    test.run(deadline=0)
    searching.reject(trial, test)


@pytest.fixture(scope="module")
def drift():
    """The test plan and the teacher for `Drift`."""
    with plan_for(steady, Drift()) as parts:
        yield parts


@pytest.fixture(scope="module")
def absolute_value():
    """The result of a search among rules for |x|, which takes two: one for each sign."""
    env = Mimic(lambda x: [abs(x[0])], 1)
    return env, *searched(env.best, env, method="rules")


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
    return Trial(gain(-1, format), 100, 0.0, 1 - loss / 50, loss, 0.1, loss, accepted, flaws)


def test_the_evaluator_measures_the_loss_in_tolerances_and_drops_the_hopeless_early(drift):
    test_plan, _ = drift
    evaluator = CandidateEvaluator(test_plan, is_late=lambda: False)
    exact, near, far = (evaluator.evaluate(gain(slope)) for slope in (-1.3, -1.0, 0.0))
    assert [trial.accepted for trial in (exact, near, far)] == [True, False, False]
    assert abs(exact.loss) < 0.01
    # A pole at 0.3 leaves that much of the start, and raises the noise's variance by 0.09 / 0.91.
    expected = 0.09 / 0.91 * (1 / 3 + 39 * 0.1**2) / test_plan.as_trained.acceptance.tolerance
    assert near.loss == pytest.approx(expected, abs=3 * near.loss_error)
    assert far.episodes < 30 < exact.episodes


def test_the_smallest_accepted_is_best_until_it_is_rejected():
    leaderboard = Leaderboard(None)
    small, middle, large = trials = [
        made_up("float8", 3, False),
        made_up("float16", 0.6, True),
        made_up("float32", 0.1, True),
    ]
    for trial in trials:
        leaderboard.add(trial)
    assert leaderboard.best() is middle
    assert (leaderboard.could_win(middle.nbytes - 1), leaderboard.could_win(middle.nbytes)) == (
        True,
        False,
    )
    leaderboard.require_larger_than(middle, 1)
    assert leaderboard.best() is large
    leaderboard.require_larger_than(large, 1)
    assert leaderboard.incumbent is None
    assert leaderboard.could_win(10**6)
    assert leaderboard.best() is not small


def test_a_flawed_student_gives_way_to_one_that_is_a_little_larger():
    leaderboard, flawed = Leaderboard(None), made_up("float32", 0.1, True, ("chatters",))
    leaderboard.add(flawed)
    assert [leaderboard.could_win(nbytes) for nbytes in (8, 11, 12)] == [True, True, False]


def test_under_a_byte_limit_the_best_is_chosen_not_the_smallest():
    leaderboard = Leaderboard(8)
    for trial in made_up("float16", 0.6, True), (best := made_up("float32", 0.2, True)):
        leaderboard.add(trial)
    assert leaderboard.best() is best


def test_any_family_can_be_added_and_the_cheapest_proposal_goes_first(drift, monkeypatch):
    def family(*candidates):
        class Listed:
            def __init__(self, context):
                self.leaderboard = context.leaderboard

            def propose(self):
                for candidate in candidates:
                    nbytes = candidate.policy.nbytes
                    is_new = not self.leaderboard.trial_of(candidate)
                    if is_new and self.leaderboard.could_win(nbytes):
                        return Proposal("a gain", nbytes, [candidate].__iter__)
                return None

        return Listed

    poor, good, wasteful = gain(-0.5, "float8"), gain(-1.3, "float16"), gain(-1.3, "float32")
    families = {"Rules": family(good), "Networks": family(poor, wasteful)}
    monkeypatch.setattr(
        search, "resolve_name", lambda path: families.get(path.split(":")[1], family())
    )
    monkeypatch.setattr(search, "TABLE_METHODS", ())
    test_plan, teacher = drift
    searching = search.Search(test_plan, teacher, SearchOptions(), Clock(600), Progress(0))
    first = searching.run()
    assert [trial.candidate for trial in searching.trials] == [poor, good]
    assert first.candidate is good
    reject(searching, test_plan, first)
    assert searching.run().candidate is wasteful


def test_it_finds_the_smallest_student_that_passes(absolute_value):
    _, chosen, trials = absolute_value
    probes = np.linspace(-1, 1, 21)[:, None]
    assert chosen.accepted and chosen.candidate.components == 2
    assert np.mean((chosen.candidate.policy.act(probes) - np.abs(probes)) ** 2) < 0.01
    assert {trial.accepted for trial in trials if trial.nbytes < chosen.nbytes} == {False}


def test_a_rejected_student_leads_to_a_larger_one():
    env = Mimic(lambda x: [x[0]], 1)
    with search_for(env.best, env, method="rules") as (searching, test_plan):
        first = searching.run()
        reject(searching, test_plan, first)
        second = searching.run()
    assert first.candidate.components == 1
    assert second.accepted and second.nbytes > first.nbytes


@pytest.mark.slow
def test_a_slow_machine_finds_the_same_student(absolute_value, monkeypatch):
    env, quick, trials = absolute_value
    monkeypatch.setattr(time, "time", lambda now=time.time: 10 * now())
    slow, again = searched(env.best, env, method="rules")
    assert [trial.mean_return for trial in again] == [trial.mean_return for trial in trials]
    assert slow.candidate.components == quick.candidate.components


def test_fine_tuning_is_proposed_for_a_near_miss_and_improves_its_return(drift):
    test_plan, teacher = drift
    context = SearchContext.of(test_plan, teacher.expert, SearchOptions())
    evaluator = CandidateEvaluator(test_plan, is_late=lambda: False)
    fine_tuning = FineTuning(context)
    context.leaderboard.add(start := evaluator.evaluate(gain(-0.9)))
    *_, refined = fine_tuning.propose().build()
    assert refined.refined
    assert refined.policy.nbytes == start.nbytes
    assert refined.policy.table.slopes.values.item() == pytest.approx(-1.3, abs=0.15)
    before, after = context.task.play_each([start.candidate.policy, refined.policy], range(20))
    assert after.returns.mean() > before.returns.mean()
    context.leaderboard.add(evaluator.evaluate(gain(-1.3, "float16")))
    assert fine_tuning.propose() is None


@pytest.mark.slow
def test_auto_finds_a_network_that_leaves_out_features_which_do_not_matter():
    env = Mimic(folds, 24)
    chosen, trials = searched(env.best, env)
    policy, probes = chosen.candidate.policy, np.random.default_rng(0).uniform(-1, 1, (200, 24))
    assert chosen.accepted
    assert policy.is_network
    assert {0, 1, 2} <= set(policy.positions) < set(range(24))
    assert np.mean((policy.act(probes) - [folds(x) for x in probes]) ** 2) < 0.02
    assert max(trial.nbytes for trial in trials) < 2 * chosen.nbytes


@pytest.mark.slow
def test_a_network_has_the_units_that_were_asked_for():
    env = Mimic(folds, 3)
    chosen, _ = searched(env.best, env, method="network", components=7)
    assert chosen.accepted
    assert chosen.candidate.policy.layers.widths == (3, 7)


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.slow
def test_a_network_fills_a_byte_limit_and_keeps_to_it(integer):
    env = Mimic(folds, 3)
    with context_for(env.best, env, max_bytes=38, integer=integer) as context:
        assert 25 < next(SizeSearch(context, Networks).propose().build()).policy.nbytes <= 38


@pytest.mark.parametrize("method", ["rules", "network", "table"])
@pytest.mark.slow
def test_every_candidate_is_evaluated_in_integers(method):
    env = Mimic(lambda x: [1.5 * abs(x[0])], 1, unit=1e-3)
    chosen, trials = searched(env.best, env, method=method, integer=True)
    assert chosen.accepted
    assert all(trial.candidate.policy.is_integer for trial in trials)


def test_a_method_without_an_integer_form_is_refused():
    with pytest.raises(FuzzyGymError, match="dct has no integer form"):
        searched(steady, Drift(), method="dct", integer=True)


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([5] * 6), spaces.MultiBinary(13)])
@pytest.mark.slow
def test_each_dimension_of_a_discrete_action_is_chosen_apart(space):
    env = Switches(space)
    chosen, _ = searched(env.best, env, method="rules", components=1)
    probes = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    assert np.mean(chosen.candidate.policy.act(probes) == [env.best(x) for x in probes]) > 0.93


@pytest.mark.slow
def test_discrete_states_get_a_table_first():
    chosen, trials = searched(Doors.best, Doors())
    assert trials[0].candidate.tabulation is not None
    assert chosen.candidate.policy.act(np.arange(10.0, 16)[:, None]).tolist() == [5, 7, 6, 6, 5, 7]


def test_a_teacher_with_a_state_is_never_tabulated():
    with pytest.raises(FuzzyGymError, match="keeps a state"):
        searched(Lagging(), Drift(), method="table")


@pytest.mark.slow
def test_a_rare_ruin_that_the_evaluator_meets_is_learned():
    chosen, _ = searched(Hazard.best, Hazard(), method="rules", rollouts=4)
    flagged = np.column_stack([np.linspace(-1, 1, 9), np.ones(9)])
    assert chosen.accepted
    assert chosen.candidate.policy.act(flagged).tolist() == [2] * 9


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_has_a_bar_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm" if is_terminal else "dumb")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "100")
    progress, trial = Progress(1), made_up("float16", 0.6, True)
    with progress.searching(Clock(100)):
        progress.set_status("trying [bold]", trial)
        progress.say(str(trial))
    text = capsys.readouterr().out
    if is_terminal:
        assert "s of at most 75: trying [bold]" in text
        assert "Best so far: rules 1, float16, 4 bytes, within tolerance" in text
    else:
        assert text == f"{trial}\n"
