"""`compress`, and the agent that it returns."""

import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from fuzzy_gym.agents.base import POLICY_NAME, PolicyAgent, Tree
from fuzzy_gym.compression.options import Criteria, Request
from fuzzy_gym.compression.readable import rule_table, rules_text
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.partitions import Boxes
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.tasks.episodes import Arena, Episodes
from fuzzy_gym.tasks.seeds import Seeds
from fuzzy_gym.tasks.source import EnvSource, env_source


def compress(
    teacher: Any,
    env: Any = None,
    *,
    env_kwargs: dict[str, Any] | None = None,
    vec_normalize: Any = None,
    verbose: int = 0,
    **options: Any,
) -> "CompressedAgent":
    """Find the smallest policy that keeps a teacher's return, and certify it.

    Args:
        teacher: A Stable-Baselines3 model or one of ours, the path of a zip or of a zoo run
            folder, a shipped agent's name, or a function from one observation to an action.
        env: An id, an Env, a VecEnv or a function that makes one. By default, the teacher's own.
        env_kwargs: Arguments for `gym.make`.
        vec_normalize: The teacher's `VecNormalize`, or its file, if it cannot be found.
        verbose: 1 prints each candidate as it is tried.
        **options: The fields of `Request` (method, components, max_bytes, rollouts, seed,
            n_jobs), of `Criteria` (tolerance, return_tolerance, confidence, max_episodes,
            time_limit) and of `GridOptions` (recipe, target, n_bins, action_bins, temperature,
            min_visits), all in `fuzzy_gym.compression.options`.

    Returns:
        The student, whatever its verdict: read `report["verdict"]`.
    """
    from fuzzy_gym.compression.pipeline import compress_teacher
    from fuzzy_gym.compression.teachers import load_teacher

    request = Request.from_options(**options)
    loaded = load_teacher(teacher, env, env_kwargs=env_kwargs, vec_normalize=vec_normalize)
    result = compress_teacher(loaded, request, _printer(verbose))
    agent = CompressedAgent(result.policy, seed=request.seed)
    agent.report, agent.states = result.report, result.states
    agent.recipe, agent._source = loaded.env.recipe, loaded.env
    return agent


class CompressedAgent(PolicyAgent):
    """A small policy that takes raw observations, with the evidence for it.

    Attributes:
        report: What `report.json` holds.
        states: A sample of the states that teacher and student visited, and of their actions.
    """

    def __init__(self, policy: Policy, env: GymEnv | str | None = None, **kwargs: Any) -> None:
        require(
            isinstance(policy, Policy),
            "a compressed agent is not trained from scratch; make one with `fuzzy-gym compress`",
        )
        super().__init__(POLICY_NAME, None, **kwargs)
        self._stored = policy
        self._source: EnvSource | None = None
        self.report: dict[str, Any] = {}
        self.states: dict[str, np.ndarray] = {}
        self._adopt_spaces(policy)
        if env is not None:
            self.set_env(env)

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

    def certify(
        self,
        teacher: Any,
        env: Any = None,
        *,
        env_kwargs: dict[str, Any] | None = None,
        vec_normalize: Any = None,
        seed: int = 0,
        n_jobs: int | None = None,
        **criteria: Any,
    ) -> dict[str, Any]:
        """Compare with a teacher again; `criteria` are `Criteria`'s fields.

        Returns `verdict`, `summary`, `score` and `certificate`. In the agent's own environment
        they also go into `report`.
        """
        from fuzzy_gym.compression.pipeline import certify_again
        from fuzzy_gym.compression.teachers import load_teacher

        loaded = load_teacher(
            teacher, env or self._own_env(), env_kwargs=env_kwargs, vec_normalize=vec_normalize
        )
        fields = certify_again(self.policy, loaded, Criteria(**criteria), seed, n_jobs)
        if env is None and not env_kwargs:
            self.report = self.report | fields
        return fields

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "CompressedAgent",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Refine the stored numbers on return, with CMA-ES. This voids the certificate.

        It runs whole generations on copies of the environment. The size stays the same, and the
        result is kept only if it does better than the starting policy on the same new episodes.
        """
        from fuzzy_gym.compression.report import SHOWN_STATES
        from fuzzy_gym.compression.students.refinement import improve

        require(self._own_env(), "learning needs an environment; call set_env first")
        source = env_source(self._own_env())
        if self.env is None:
            recipe = self.recipe
            self.set_env(source.make())
            self.recipe, self._source = recipe, source
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        self._void_certificate()
        generations = 0

        def advance(policy: Policy, played: Episodes) -> bool:
            nonlocal generations
            self._stored, generations = policy, generations + 1
            self.logger.record("rollout/ep_rew_mean", float(played.returns.mean()))
            callback.update_locals({"dones": np.zeros(self.n_envs, dtype=bool)})
            for _ in range(
                -(-played.lengths.sum() // self.n_envs)
            ):  # callbacks count calls as steps
                self.num_timesteps += self.n_envs
                if not callback.on_step():
                    return False
            if log_interval and generations % log_interval == 0:
                self.dump_logs()
            return self.num_timesteps < total_timesteps

        start = self._stored
        try:
            with Arena(source.make) as arena:
                seed = int(self._sampling_rng.integers(2**31))
                seeds = Seeds("refinement", seed)
                start = improve(start, arena, seeds, seed, advance)
                if self.states:
                    visited = arena.play(start.act, seeds.take(8), record=True, masked=True)
                    self.states = self.states | {"student": visited.sample(SHOWN_STATES)}
        finally:  # an interrupted search has not shown that it did better
            self._stored = start
            self._void_certificate()
        callback.on_training_end()
        return self

    def dump_logs(self) -> None:
        self.logger.record("time/total_timesteps", self.num_timesteps)
        self.logger.dump(self.num_timesteps)

    def save_folder(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write what `fuzzy-gym compress` writes: the policy, both reports and the C header."""
        from fuzzy_gym.agents.bundle import FILES, write_bundle
        from fuzzy_gym.folders import claim_folder

        with claim_folder(folder, FILES, overwrite=overwrite) as claimed:
            write_bundle(self, claimed)

    def set_env(self, env: GymEnv | str, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        require(
            self._vec_normalize_env is None or not self._vec_normalize_env.norm_obs,
            "a compressed agent takes raw observations; leave out VecNormalize",
        )
        self._source = None

    def _own_env(self) -> Any:
        return self._source or self.env or self.recipe

    def _void_certificate(self) -> None:
        report = self.report
        self.report = report | {
            "verdict": None,
            "summary": ["No verdict: the policy has been refined since it was certified."],
            "score": None,
            "certificate": None,
            "refined": True,
            "w1": None,
            "errors": None,
            "bounds": [],
            "returns": report.get("returns", {}) | {"projected": None},
            "rules": rule_table(self.policy),
            "candidates": [one | {"chosen": False} for one in report.get("candidates", [])],
        }
        self.report.pop("c_check", None)
        if self.states:
            actions = self.policy.act(self.states["teacher"])
            self.states = self.states | {"student_actions": actions}

    def _setup_model(self) -> None:
        """The policy is given, so there is nothing to build."""

    def _contents(self) -> Tree:
        return {"report": self.report, "states": self.states}

    def _set_contents(self, policy: Policy, contents: Tree) -> None:
        self._stored, self.report = policy, dict(contents["report"])
        self.states = dict(contents["states"])

    @classmethod
    def _from_contents(
        cls, policy: Policy, contents: Tree, custom_objects: Tree, **kwargs: Any
    ) -> Self:
        unknown = kwargs.keys() - {"seed", "verbose", "tensorboard_log"}
        require(not unknown, f"a compressed agent has no setting {', '.join(sorted(unknown))}")
        agent = cls(policy, **kwargs)
        agent._set_contents(policy, contents)
        return agent


def _printer(verbose: int) -> Callable[[str], None]:
    return lambda line: print(line, flush=True) if verbose else None
