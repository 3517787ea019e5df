import multiprocessing
import os
import sqlite3

import numpy as np
import pytest

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.simulation import workers
from fuzzy_gym.simulation.task import Task
from tests.plants import Servo, certify, linear, pd, plain_loop

CONDITIONS = {"rough": {"noise": 0.1, "set": {"load": {"low": 0.0, "high": 1.0}}}}


def result(**options):
    return certify(linear((-7, -3)), conditions=CONDITIONS, max_episodes=150, **options)


@pytest.fixture(scope="module")
def alone():
    return result()


def crashing_once(marker):
    """Takes its worker down in the middle of an episode."""
    parent = os.getpid()

    class Crashing(Servo):
        def step(self, action):
            if self.np_random_seed == 30 and os.getpid() != parent and not os.path.exists(marker):  # noqa: PTH110
                os.close(os.open(marker, os.O_CREAT))
                os._exit(1)
            return super().step(action)

    return Crashing


def assert_nothing_is_lost(tmp_path, **options):
    with Task(crashing_once(str(tmp_path / "crashed")), **options) as task:
        returns = task.play(linear(), range(60)).returns
    assert (tmp_path / "crashed").exists()
    np.testing.assert_array_equal(returns, plain_loop(Servo(), linear(), range(60)))


@pytest.mark.slow
def test_local_workers_change_nothing(alone):
    assert result(n_jobs=2) == alone


@pytest.mark.slow
def test_a_lost_local_worker_loses_nothing(tmp_path):
    assert_nothing_is_lost(tmp_path, n_jobs=2)


@pytest.mark.slow
def test_a_teacher_that_cannot_be_sent_plays_here(alone):
    connection = sqlite3.connect(":memory:")
    assert result(teacher=lambda x: connection and pd(x), n_jobs=2) == alone


def test_a_daemon_process_plays_alone(alone):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(result, kwds={"n_jobs": 2}) == alone


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as own:
        yield own.scheduler_address


@pytest.mark.slow
def test_a_cluster_changes_nothing_even_when_it_plays_ahead(alone, cluster, monkeypatch):
    assert result(scheduler=cluster) == alone
    monkeypatch.setattr("fuzzy_gym.certification.sequential._JOBS_PER_BATCH", 1)
    monkeypatch.setattr(workers.Cluster, "count", property(lambda _: 8, lambda *_: None), False)
    assert result(scheduler=cluster) == alone


@pytest.mark.slow
def test_a_lost_cluster_worker_loses_nothing(tmp_path, cluster):
    assert_nothing_is_lost(tmp_path, scheduler=cluster)


@pytest.mark.slow
def test_a_cluster_without_workers_is_named(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 1)
    options = {"host": "127.0.0.1", "dashboard_address": None}
    empty = distributed.LocalCluster(n_workers=0, **options)
    with empty, pytest.raises(FuzzyGymError, match="has no workers"):
        result(scheduler=empty.scheduler_address)
