"""`compress`: from whatever the user has to a small agent with its evidence."""

import inspect
from collections.abc import Sequence
from typing import Any

from fuzzy_gym.agents.compressed import CompressedAgent
from fuzzy_gym.agents.keywords import checked
from fuzzy_gym.certification.criteria import Criteria
from fuzzy_gym.certification.setup import Setup, picked
from fuzzy_gym.compression.options import GridOptions, Request
from fuzzy_gym.compression.pipeline import compress_teacher
from fuzzy_gym.compression.progress import Progress
from fuzzy_gym.compression.repeating import command
from fuzzy_gym.compression.teachers import load_teacher
from fuzzy_gym.runtime.interrupts import sigterm_as_interrupt
from fuzzy_gym.simulation.conditions import ConditionsLike

# They change nothing in the result.
_NOT_REPEATED = ("teacher", "verbose", "n_jobs", "scheduler")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped `compress`. `student` is the best so far, with no verdict."""

    def __init__(self, student: CompressedAgent) -> None:
        super().__init__("the best student so far is this exception's `student`")
        self.student = student


@checked
def compress(
    teacher: Any,
    env: Any = None,
    *,
    env_kwargs: dict[str, Any] | None = None,
    vec_normalize: Any = None,
    teacher_output: str | int | None = None,
    action_scaling: str | None = None,
    teacher_frames: int | None = None,
    method: str = "auto",
    components: int | None = None,
    max_bytes: int | None = None,
    integer: bool = False,
    memory: str = "auto",
    tolerance: float = Criteria.tolerance,
    return_tolerance: float | None = None,
    conditions: ConditionsLike | None = None,
    limit: str | Sequence[str] | None = None,
    confidence: float = Criteria.confidence,
    max_episodes: int = Criteria.max_episodes,
    time_limit: float = Criteria.time_limit,
    feature_names: str | Sequence[str] | None = None,
    rollouts: int | None = None,
    recipe: str = "repaired",
    target: str | None = None,
    n_bins: int | None = None,
    action_bins: int | None = None,
    temperature: float = 1.0,
    min_visits: int | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    scheduler: str | None = None,
    verbose: int = 0,
) -> CompressedAgent:
    """Find the smallest policy that keeps a teacher's return, and certify it.

    Args:
        teacher: A Stable-Baselines3 model, its zip or its zoo run folder; an ONNX, TorchScript or
            `torch.export` file; an `nn.Module`; one of our agents or a shipped one's name; or a
            function from one observation to an action.
        env: An id, an Env, a VecEnv or a function that makes one. By default, the teacher's own.
            A live environment is played too, and is left freshly reset.
        env_kwargs: Arguments for `gym.make`.
        vec_normalize: The teacher's `VecNormalize` or its file, if it cannot be found. False says
            that it had none.
        teacher_output: For ONNX and PyTorch, the output that holds the action.
        action_scaling: For ONNX and PyTorch, what turns that output into a Box action: "none",
            "rescale" or "tanh".
        teacher_frames: How many stacked frames the teacher reads. The student then takes one
            frame, and remembers what it needs.
        method: "auto", "rules", "network", "table", or a basis for a table: "dct", "dft", "db4",
            "svd", "gmm" or "fixed-gmm".
        components: The rules, hidden units, coefficients, rank or Gaussians. By default, the
            fewest that pass.
        max_bytes: Find the best policy of at most this size, instead of the smallest that passes.
        integer: Whether the student is computed in integers, with the same bits in Python and C.
        memory: "auto" lets the student remember where that pays, and "none" forbids it.
        tolerance: The loss of mean return that a pass allows. The default is at most 2% of the
            teacher's lead over a trivial policy, and at most 5% of its own return or cost.
        return_tolerance: The same in the task's own units. It takes the place of `tolerance`.
        conditions: A YAML file or a mapping, such as `{"late": {"delay": 1}}`. The student is
            trained in each, and must pass in each.
        limit: One or more bounds on a figure from `info`, such as "fell<=0.01".
        confidence: How sure a verdict must be.
        max_episodes: The most pairs of episodes for a verdict, in each condition.
        time_limit: Seconds after which the best so far is kept.
        feature_names: A name for each feature, as a list or separated by commas.
        rollouts: The teacher's recorded episodes: 64 or 100,000 steps, or 200 for a table.
        recipe: For tables, "repaired" or "paper", which is Mazoure et al. to the letter.
        target: What a table holds: the "action", the "actor"'s distribution or the "critic"'s.
        n_bins: A table's bins for each feature.
        action_bins: Bins for each Box action dimension, where a table holds probabilities.
        temperature: Of the critic's Boltzmann policy.
        min_visits: A table's cells that were visited less often are pruned.
        seed: The same seed gives the same student, however many processes play.
        n_jobs: Processes that play episodes. By default the cores, up to 8.
        scheduler: The address of a Dask scheduler, whose workers then play.
        verbose: 1 shows the search as it goes.

    Returns:
        The student, whatever its verdict: read `report["verdict"]` and `report["summary"]`.

    Raises:
        FuzzyGymError: For input that cannot be used. The message names the cause.
        KeyboardInterrupt: On Ctrl-C or SIGTERM. Once there is a student, it is the exception's
            `student`.

    Examples:
        >>> small = compress("afcdrl/CartPole-v1", n_jobs=1)
        >>> small.report["verdict"]
        'pass'
    """
    keywords = dict(locals())
    request = Request(
        grid=GridOptions(**picked(GridOptions, keywords)), **picked(Request, keywords)
    )
    setup = Setup.of(keywords)
    changed = {
        name: keywords[name]
        for name, parameter in inspect.signature(compress).parameters.items()
        if name not in _NOT_REPEATED and repr(keywords[name]) != repr(parameter.default)
    }
    with sigterm_as_interrupt():
        loaded = load_teacher(
            teacher,
            env,
            env_kwargs=env_kwargs,
            vec_normalize=vec_normalize,
            teacher_output=teacher_output,
            action_scaling=action_scaling,
            teacher_frames=teacher_frames,
        )
        result = compress_teacher(
            loaded, request, setup, Progress(verbose), command(teacher, changed)
        )
    student = CompressedAgent.of(result, loaded.env)
    if result.report.run.interrupted:
        raise Interrupted(student)
    return student
