"""The agent that `compress` returns."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from fuzzy_gym.agents.base import POLICY_NAME, PolicyAgent, Tree
from fuzzy_gym.agents.keywords import checked
from fuzzy_gym.certification.criteria import Criteria
from fuzzy_gym.certification.grounds import Grounds, is_bound_to, keeping_grounds
from fuzzy_gym.compression.readable import rules_text
from fuzzy_gym.compression.revising import with_certificate, without_certificate
from fuzzy_gym.runtime.archive import File
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.partitions import Boxes
from fuzzy_gym.runtime.parts import digest
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.simulation.choosing import choose_env
from fuzzy_gym.simulation.conditions import ConditionsLike
from fuzzy_gym.simulation.recipe import recipe_in
from fuzzy_gym.simulation.seeds import Seeds
from fuzzy_gym.simulation.source import EnvSource, env_source

if TYPE_CHECKING:
    from fuzzy_gym.compression.reporting import Certified, Compressed
    from fuzzy_gym.simulation.traces import Trace


class CompressedAgent(PolicyAgent):
    """A small policy that takes raw observations, with the evidence for it.

    Attributes:
        states: A sample of the states that teacher and student visited, and of their actions.
        traces: Both sides over time, in a typical episode and in the worst.

    Examples:
        >>> small = CompressedAgent.load("compressed/CartPole-v1")  # or from `compress`
        >>> small.report["verdict"]
        'pass'
    """

    @checked
    def __init__(
        self,
        policy: Policy,
        env: GymEnv | str | None = None,
        *,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
    ) -> None:
        """Wrap a policy, with no report. The keywords are those of Stable-Baselines3."""
        require(
            isinstance(policy, Policy),
            "a compressed agent is not trained from scratch; make one with `fuzzy-gym compress`",
        )
        super().__init__(
            POLICY_NAME,
            None,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=seed,
            device=device,
        )
        self._stored = policy
        self._source: EnvSource | None = None
        self._report: Tree = {}
        self._conditions: Tree = {}  # the definitions of those that the report names
        self.states: dict[str, np.ndarray] = {}
        self.traces: list[Trace] = []
        self._adopt_spaces(policy)
        if env is not None:
            self.set_env(env)

    @classmethod
    def of(cls, result: "Compressed", source: EnvSource) -> Self:
        agent = cls(result.policy, seed=result.report.seed % 2**32)
        agent.report, agent.states, agent.traces = (
            result.report.as_json(),
            result.states,
            result.traces,
        )
        agent._conditions = result.conditions
        agent.recipe, agent._source = result.recipe, replace(source, recipe=result.recipe)
        return agent

    @property
    def report(self) -> dict[str, Any]:
        """What `report.json` holds. It has no verdict once the policy has changed in any way."""
        if not is_bound_to(self._report, self._stored):
            self._void_certificate("set_parameters")
        return self._report

    @report.setter
    def report(self, report: dict[str, Any]) -> None:
        self._report = report

    def to_policy(self) -> Policy:
        return self._stored

    def sample(self, observation: Any, noise: bool = False) -> np.ndarray:
        """Draw by the inverse CDF. With `noise`, a Box action is uniform within its bin."""
        return self.policy.sample(observation, self._sampling_rng, noise=noise)

    def log_prob(self, observation: Any, action: ArrayLike) -> np.ndarray:
        """The log-probability of the action's bin; 0 or -inf for a deterministic policy."""
        return self.policy.log_prob(observation, action)

    def sample_pairs(self, n: int, noise: bool = False) -> tuple[Any, np.ndarray]:
        """Draw state bins uniformly, then an action in each (Mazoure et al., 3.4).

        With the paper's quantile bins that follows the teacher's visits along each feature. A
        state is the middle of its bin or, with `noise`, uniform within it.
        """
        from fuzzy_gym.compression.students.tables.tabulation import bin_bounds

        partition, space, rng = (
            self.policy.partition,
            self.policy.observation_space,
            self._sampling_rng,
        )
        require(self.states and isinstance(partition, Boxes), "state bins need a grid method")
        assert isinstance(partition, Boxes)
        visited = self.states["teacher"]
        bounds = bin_bounds(partition, visited.min(axis=0), visited.max(axis=0))
        low, high = np.stack([rng.choice(own, n) for own in bounds], axis=1).transpose(2, 0, 1)
        shares = np.where(noise & ~space.discrete, rng.random(low.shape), 0.5)
        observations = space.unflatten(low + shares * (high - low))
        return observations, self.sample(observations, noise)

    def rules(self) -> str:
        """The rules as a table, in the observation's own units."""
        return rules_text(self.policy)

    @checked
    def certify(
        self,
        teacher: Any,
        env: Any = None,
        *,
        env_kwargs: dict[str, Any] | None = None,
        vec_normalize: Any = None,
        teacher_output: str | int | None = None,
        action_scaling: str | None = None,
        teacher_frames: int | None = None,
        tolerance: float = Criteria.tolerance,
        return_tolerance: float | None = None,
        conditions: ConditionsLike | None = None,
        limit: str | Sequence[str] | None = None,
        confidence: float = Criteria.confidence,
        max_episodes: int = Criteria.max_episodes,
        time_limit: float = Criteria.time_limit,
        feature_names: str | Sequence[str] | None = None,
        seed: int = 0,
        n_jobs: int | None = None,
        scheduler: str | None = None,
    ) -> dict[str, Any]:
        """Compare with a teacher again, on seeds that no compression uses.

        The conditions and limits of its last certificate are kept, and so is the worst that was
        seen of this policy in the same task.

        Args:
            teacher: Anything that `compress` takes.
            env: By default, the environment that this agent was made in.
            env_kwargs: Arguments for `gym.make`.
            vec_normalize: The teacher's `VecNormalize` or its file, or False if it had none.
            teacher_output: For ONNX and PyTorch, the output that holds the action.
            action_scaling: For ONNX and PyTorch: "none", "rescale" or "tanh".
            teacher_frames: How many stacked frames the teacher reads, where this agent takes one.
            tolerance: The loss of mean return that a pass allows, as for `compress`.
            return_tolerance: The same in the task's own units.
            conditions: A YAML file or a mapping of conditions, in each of which it must pass.
                "none" drops the saved ones.
            limit: One or more bounds on a figure from `info`, such as "fell<=0.01". "none", alone
                or among them, drops the saved ones.
            confidence: How sure a verdict must be.
            max_episodes: The most pairs of episodes for a verdict, in each condition.
            time_limit: Seconds after which the verdict is what the episodes so far show.
            feature_names: The names that `conditions` uses, if the policy has none.
            seed: Chooses the episodes.
            n_jobs: Processes that play episodes. By default the cores, up to 8.
            scheduler: The address of a Dask scheduler, whose workers then play.

        Returns:
            The keys of a report that a verdict rests on: `verdict`, `summary`, `score`,
            `certificate`, `conditions`, `limits` and others. In the agent's own environment they
            also go into `report`.

        Raises:
            FuzzyGymError: For input that cannot be used.
        """
        keywords = dict(locals())
        from fuzzy_gym.certification.setup import Setup
        from fuzzy_gym.compression.pipeline import certify
        from fuzzy_gym.compression.teachers.loading import load_teacher_for

        grounds, own = Grounds.of(self.report), self._own_env()
        setup = keeping_grounds(Setup.of(keywords), grounds, self._conditions)
        loaded = load_teacher_for(
            self.policy,
            self.report,
            teacher,
            choose_env(env, env_kwargs, own)[0] if own else env,
            env_kwargs=None if own else env_kwargs,
            vec_normalize=vec_normalize,
            teacher_output=teacher_output,
            action_scaling=action_scaling,
            teacher_frames=teacher_frames,
        )
        result = certify(self.policy, loaded, setup, grounds, seed)
        recipes = [recipe and recipe.to_tree() for recipe in (self.recipe, result.recipe)]
        if (env is None and not env_kwargs) or (all(recipes) and len({*map(digest, recipes)}) == 1):
            self.adopt(result)
        return asdict(result.findings)

    def adopt(self, result: "Certified") -> None:
        """Replace its certificate with a new one, which may be from another environment."""
        self.report, self._conditions = with_certificate(self.report, result), result.conditions
        self.traces, self.recipe = result.traces, result.recipe

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "CompressedAgent",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Refine the stored numbers on return. This voids the certificate.

        It runs whole batches of episodes on copies of the environment, by CMA-ES or natural
        gradient. The size stays the same, and the policy is replaced only by one that has done
        better on the same new episodes. A last such comparison follows `total_timesteps`.

        Args:
            total_timesteps: Steps to play, at least.
            callback: Told of every step, after each batch.
            log_interval: Batches between logs; None for no logs.
            tb_log_name: The run's name in TensorBoard.
            reset_num_timesteps: If false, carry on the count.
            progress_bar: Show one.

        Raises:
            FuzzyGymError: It has no environment.
        """
        from fuzzy_gym.compression.reporting import student_states
        from fuzzy_gym.compression.students.refinement import Refinement
        from fuzzy_gym.compression.teachers.folding import as_student_sees
        from fuzzy_gym.simulation.replay import ReplayCheck
        from fuzzy_gym.simulation.task import Task

        require(self._own_env(), "learning needs an environment; call set_env first")
        source = as_student_sees(env_source(self._own_env()), self._stored, self.report)
        if self.env is None:
            recipe = self.recipe
            self.set_env(source.make())
            self.recipe, self._source = recipe, source
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        self._void_certificate("learn")
        try:
            with Task(source) as task:
                seed = int(self._sampling_rng.integers(2**31))
                ReplayCheck(task, self._stored, seed)
                seeds, counted = Seeds("refinement", seed), task.steps
                refinement = Refinement(self._stored, task, None, seeds, seed)
                for batch, self._stored in enumerate(refinement, 1):
                    if not is_bound_to(self._report, self._stored):  # a callback may save it
                        self._void_certificate("learn")
                    returns = refinement.ground.returns
                    self.logger.record("rollout/ep_rew_mean", float(returns.mean()))
                    goes_on, counted = self._count(task.steps - counted, callback), task.steps
                    if goes_on and log_interval and batch % log_interval == 0:
                        self.dump_logs()
                    if not goes_on or self.num_timesteps >= total_timesteps:
                        break
                self._stored = [self._stored, *refinement.challenge()][-1]
                if self.states:
                    visited = task.play(self._stored, seeds.take(8), record=True)
                    self.states = self.states | student_states(self._stored, visited)
        finally:
            self._void_certificate("learn")
        callback.on_training_end()
        return self

    def _count(self, steps: int, callback: BaseCallback) -> bool:
        """Tell a callback of steps that were played. False if it says to stop."""
        callback.update_locals({"dones": np.zeros(self.n_envs, dtype=bool)})
        for _ in range(-(-steps // self.n_envs)):
            self.num_timesteps += self.n_envs
            if not callback.on_step():
                return False
        return True

    def dump_logs(self) -> None:
        self.logger.record("time/total_timesteps", self.num_timesteps)
        self.logger.dump(self.num_timesteps)

    def save_folder(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write what `fuzzy-gym compress` writes: the policy, both reports and the C header.

        Args:
            folder: Created if it is missing.
            overwrite: Replace an earlier result there.

        Raises:
            FuzzyGymError: The folder holds a result or is in use, or the agent has no report.
        """
        from fuzzy_gym.agents.bundle import FILES, write_bundle
        from fuzzy_gym.folders import claim_folder

        with claim_folder(folder, FILES, overwrite=overwrite) as claimed:
            write_bundle(self, claimed)

    def set_env(self, env: GymEnv | str, force_reset: bool = True) -> None:
        """A verdict stays that of the environment in which it was earned, and so does `recipe`."""
        certified_in = self.recipe
        super().set_env(env, force_reset)
        if self.report.get("verdict"):
            self.recipe = certified_in
        require(
            self._vec_normalize_env is None or not self._vec_normalize_env.norm_obs,
            "a compressed agent takes raw observations; leave out VecNormalize",
        )
        self._source = None

    def set_parameters(
        self, load_path_or_dict: File | Tree, exact_match: bool = True, device: Any = "auto"
    ) -> None:
        """Take the policy of a file or of `get_parameters()`, with its report and its task.

        A verdict comes along only if it was earned by that very policy.
        """
        tree = (
            load_path_or_dict
            if isinstance(load_path_or_dict, dict)
            else self._read(load_path_or_dict)
        )
        super().set_parameters(tree, exact_match, device)
        if self.report.get("verdict"):
            self.recipe = recipe_in(tree)

    def _own_env(self) -> Any:
        return self._source or self.env or self.recipe

    def _void_certificate(self, call: str) -> None:
        self._report, self.traces = without_certificate(self._report, self._stored, call), []
        if self.states and self.policy.memory is None:
            actions = self.policy.act(self.states["teacher"])
            self.states = self.states | {"student_actions": actions}

    def _setup_model(self) -> None:
        """The policy is given, so there is nothing to build."""

    def _contents(self) -> Tree:
        return {
            "report": self.report,
            "conditions": self._conditions,
            "states": self.states,
            "traces": self.traces,
        }

    def _set_contents(self, policy: Policy, contents: Tree) -> None:
        self._stored, self.report = policy, dict(contents["report"])
        self.states, self.traces = dict(contents["states"]), list(contents["traces"])
        self._conditions = dict(contents["conditions"])
        if not is_bound_to(self._report, policy):
            self._void_certificate("set_parameters")

    @classmethod
    def _from_contents(
        cls, policy: Policy, contents: Tree, custom_objects: Tree, **kwargs: Any
    ) -> Self:
        unknown = kwargs.keys() - {"seed", "verbose", "tensorboard_log"}
        require(not unknown, f"a compressed agent has no setting {', '.join(sorted(unknown))}")
        agent = cls(policy, **kwargs)
        agent._set_contents(policy, contents)
        return agent
