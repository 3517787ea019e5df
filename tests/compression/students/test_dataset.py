"""The shared store, and imitation on it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fuzzy_gym.compression.students.imitation import Imitation
from fuzzy_gym.compression.students.ladder import Ladder
from fuzzy_gym.compression.students.rules import Rules
from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.memory import Earlier, Memory
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.tables import Sloped
from tests.compression.students.benches import bench_for
from tests.compression.toys import Drift, Lagging


def linear(bench, slope):
    task = bench.workshop.task
    table = Sloped(Numbers.of([[0.0]]), Numbers.of([[[slope]]]))
    return Policy(task.observation_space, Whole(1), table, Continuous(task.action_space))


@pytest.fixture
def bench():
    with bench_for(lambda x: -1.3 * x, Drift()) as (bench, _):
        yield bench


def test_a_teacher_with_a_state_advises_along_the_students_own_episodes():
    with bench_for(Lagging(), Drift()) as (bench, _):
        bench.store.visit([linear(bench, -0.5)], episodes=3)
    lesson = bench.store.lessons[-1]
    x = lesson.features.reshape(3, 40)
    assert_allclose(lesson.actions.reshape(3, 40), -0.5 * x, atol=1e-6)
    before = np.column_stack([x[:, 0], x[:, :-1]])
    assert_allclose(lesson.labels.reshape(3, 40), -x - 0.25 * before, atol=1e-6)


def test_students_meet_the_same_new_seeds_and_are_ranked_by_merit(bench):
    good, poor = bench.store.visit([linear(bench, -1.3), linear(bench, -0.5)], 4).mean(axis=1)
    bench.store.visit([linear(bench, -1.3)], episodes=4)
    first, second = (lesson.seeds for lesson in bench.store.lessons)
    assert good == pytest.approx(-40 * 0.1**2, rel=0.3)
    assert poor < 2 * good
    assert first[:4].tolist() == first[4:].tolist()
    assert len({*first, *second, *bench.store.shown.seeds}) == 8 + 64


def test_a_runaway_student_does_not_swamp_the_examples(bench):
    bench.store.visit([linear(bench, 1.0)], episodes=20)
    assert np.abs(bench.store.lessons[-1].features).max() > 1e12
    examples = bench.store.examples()
    assert np.abs(examples.extent).max() < 10
    assert [examples.even.sum(), examples.early.sum()] == pytest.approx([1, 1])


def test_the_error_is_the_mean_distance_in_deviations_of_the_teachers_actions(bench):
    actions = bench.store.shown.actions
    assert bench.store.error(linear(bench, -1.3)) < 1e-6
    expected = 0.5 * np.abs(actions).mean() / actions.std()
    assert bench.store.error(linear(bench, -0.65)) == pytest.approx(expected, rel=1e-4)


def test_imitation_recovers_the_gain_and_its_first_draft_plays_nothing(bench):
    task, kind = bench.workshop.task, Rules(bench.workshop.request, 1, 1, 0)
    drafts, steps = Imitation(bench, kind).drafts(1, None, precise=True), task.steps
    next(drafts)
    assert task.steps == steps
    *_, last = drafts
    assert last.candidate.format == "int8"  # float8 has nothing between 1.25 and 1.375
    assert_allclose(last.candidate.policy.table.slopes.values, [[[-1.3]]], atol=0.01)


def test_a_ladder_trains_behind_a_memory():
    with bench_for(Lagging(), Drift()) as (bench, _):
        *_, candidate = Ladder(bench, Rules, Memory(1, (Earlier(0),))).offer().make()
    assert candidate.policy.memory is not None
    assert_allclose(candidate.policy.table.slopes.values, [[[-1, -0.25]]], atol=0.02)
