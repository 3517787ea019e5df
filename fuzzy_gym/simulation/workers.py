"""Running jobs in other processes: this machine's, or a Dask cluster's."""

import io
import multiprocessing
import pickle
import signal
import sys
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle
import loky
from threadpoolctl import threadpool_limits

from fuzzy_gym.runtime.errors import FuzzyGymError
from fuzzy_gym.simulation.env_simulator import EnvCache
from fuzzy_gym.simulation.environment.source import suppress_warnings

AnyJob = Callable[[EnvCache], Any]

CONNECT_SECONDS = 10
# A batch of episodes makes about this many jobs, so more workers would mostly wait.
_MAX_DEFAULT_WORKERS = 8
_ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
_LOST = "workers keep dying: the environment crashes them, or they run out of memory"


class _JobPickler(cloudpickle.Pickler):
    """Leaves the resident out. On Python 3.13.0 only a subclass can set this hook."""

    resident: object = None

    def persistent_id(self, value: object) -> str | None:
        return "resident" if value is self.resident and value is not None else None


class _JobUnpickler(pickle.Unpickler):
    """Puts a worker's resident back, or raises the error with which it failed to load there."""

    resident: object = None

    def persistent_load(self, _: str) -> object:
        if isinstance(self.resident, Exception):
            raise self.resident
        return self.resident


class Workers(ABC):
    """Each has its own instances of the environment, and keeps the `resident`.

    That is an object, such as a teacher, which jobs then need not carry.
    """

    count: int
    is_remote = False

    def __init__(self, cache: EnvCache, resident: object) -> None:
        self._resident, self._key = resident, uuid.uuid4().hex
        try:
            kept = cloudpickle.dumps(resident)
        except Exception:  # say, a function that holds a connection
            kept, self._resident = pickle.dumps(None), None
        source = cloudpickle.dumps(cache.source)
        self._payload = pickle.dumps((source, cache.masked, kept, "mujoco" in sys.modules))

    def pack(self, job: AnyJob) -> bytes | None:
        """None if the job cannot leave this process."""
        pickler = _JobPickler(stream := io.BytesIO())
        pickler.resident = self._resident
        try:
            pickler.dump(job)
        except Exception:
            return None
        return stream.getvalue()

    @abstractmethod
    def run(self, jobs: Sequence[bytes]) -> list[Any]:
        """The results in order. A job whose worker is lost runs again."""

    def run_everywhere(self, job: bytes) -> list[Any]:
        return self.run([job] * self.count)

    @abstractmethod
    def close(self, at_once: bool) -> None: ...


class LocalWorkers(Workers):
    def __init__(self, cache: EnvCache, resident: object, count: int) -> None:
        super().__init__(cache, resident)
        self.count = count
        self._start()

    def run(self, jobs: Sequence[bytes]) -> list[Any]:
        for _ in range(2):
            try:
                futures = [self._pool.submit(_run, self._key, None, job) for job in jobs]
                return [future.result() for future in futures]
            except loky.BrokenProcessPool:
                self.close(at_once=True)
                self._start()
        raise FuzzyGymError(f"{_LOST}. Try --n-jobs 1")

    def close(self, at_once: bool) -> None:
        self._pool.shutdown(kill_workers=at_once)

    def _start(self) -> None:
        self._pool = loky.ProcessPoolExecutor(
            self.count, initializer=_adopt, initargs=(self._key, self._payload), env=_ONE_THREAD
        )
        self._pool.submit(int)  # they start up while this process goes on


class Cluster(Workers):
    is_remote = True

    def __init__(self, cache: EnvCache, resident: object, scheduler: str) -> None:
        super().__init__(cache, resident)
        self._client = connect(scheduler)
        # Computed, not scattered, so that it outlives any worker that holds it.
        self._shared = self._client.submit(bytes, self._payload, key=f"payload-{self._key}")
        self._checked = list(self._client.nthreads())
        self.count = len(self._checked)

    def run(self, jobs: Sequence[bytes]) -> list[Any]:
        return self._gather([(job, self._checked) for job in jobs])

    def run_everywhere(self, job: bytes) -> list[Any]:
        return self._gather([(job, [worker]) for worker in self._checked])

    def close(self, at_once: bool) -> None:
        with suppress(Exception):
            self._client.run(_leave, self._key)
        self._client.close()

    def _gather(self, placed: Sequence[tuple[bytes, list[str]]]) -> list[Any]:
        from distributed import KilledWorker

        options = {"pure": False, "allow_other_workers": True}
        futures = [
            self._client.submit(_run, self._key, self._shared, job, workers=workers, **options)
            for job, workers in placed
        ]
        try:
            return self._client.gather(futures)
        except KilledWorker as error:
            raise FuzzyGymError(_LOST) from error


def connect(scheduler: str) -> Any:
    """A client of a Dask scheduler that has at least one worker."""
    try:
        import distributed
    except ImportError:
        raise FuzzyGymError("--scheduler needs fuzzy-gym's `dask` extra") from None
    try:
        client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FuzzyGymError(f"no Dask scheduler answers at {scheduler}: {error}") from error
    try:
        client.wait_for_workers(1, timeout=CONNECT_SECONDS)
    except TimeoutError as error:
        client.close()
        raise FuzzyGymError(f"the scheduler at {scheduler} has no workers") from error
    return client


def start_workers(
    cache: EnvCache, resident: object, n_jobs: int | None, scheduler: str | None
) -> Workers | None:
    """None where this process must do all the work."""
    count = n_jobs or min(loky.cpu_count(), _MAX_DEFAULT_WORKERS)
    if scheduler is None and (count == 1 or multiprocessing.current_process().daemon):
        return None
    try:
        cloudpickle.dumps(cache.source)
    except Exception as error:
        if scheduler is None:
            return None
        raise FuzzyGymError(f"this environment cannot be sent to a cluster: {error}") from error
    if cache.source.build is None:
        return None
    return (
        Cluster(cache, resident, scheduler) if scheduler else LocalWorkers(cache, resident, count)
    )


# What follows runs in a worker.

_payloads: dict[str, bytes] = {}
_loaded: dict[str, tuple[EnvCache, Any]] = {}
# Episodes seed the global generators, so a process plays one job at a time.
_playing = threading.Lock()


def _adopt(key: str, payload: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    _payloads[key] = payload
    Finalize(None, _leave, (key,), exitpriority=0)


def _leave(key: str) -> None:
    with _playing:
        if key in _loaded:
            _loaded.pop(key)[0].close()


def _run(key: str, payload: bytes | None, job: bytes) -> Any:
    with _playing:
        if key not in _loaded:
            _loaded[key] = _set_up(payload or _payloads[key])
        unpickler = _JobUnpickler(io.BytesIO(job))
        cache, unpickler.resident = _loaded[key]
        return unpickler.load()(cache)


def _set_up(payload: bytes) -> tuple[EnvCache, Any]:
    source, masked, kept, uses_mujoco = pickle.loads(payload)
    if uses_mujoco:  # so that `suppress_warnings` reaches its warnings
        with suppress(ImportError):
            import_module("mujoco")
    with suppress_warnings():
        cache = EnvCache(pickle.loads(source), masked)
        try:
            resident = pickle.loads(kept)
        except Exception as error:  # the environment may still be played without it
            resident = error
    threadpool_limits(1)
    return cache, resident
