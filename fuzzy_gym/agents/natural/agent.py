"""`NaturalActorCritic`: when it acts, and how a batch becomes a step."""

from collections import deque
from dataclasses import astuple, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import GymEnv

from fuzzy_gym.agents.base import Tree, saved_array
from fuzzy_gym.agents.keywords import arguments, checked
from fuzzy_gym.agents.natural.experience import KEPT_BATCHES, Experience, stretches
from fuzzy_gym.agents.natural.horizon import Longest, share_of_step
from fuzzy_gym.agents.natural.settings import NaturalSettings
from fuzzy_gym.agents.natural.survival import SurvivalBonus, is_noise_too_dear
from fuzzy_gym.agents.online import OnlineAgent
from fuzzy_gym.agents.settings import Schedule
from fuzzy_gym.distributional.compiling import REORDER, kernel
from fuzzy_gym.policy_gradient import Gaussian, Network, Transitions, natural_step
from fuzzy_gym.policy_gradient.fisher import inverse_spread
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.heads import Continuous
from fuzzy_gym.runtime.layers import Layers
from fuzzy_gym.runtime.numbers import Numbers
from fuzzy_gym.runtime.partitions import Whole
from fuzzy_gym.runtime.policy import Policy
from fuzzy_gym.runtime.spaces import NO_BOUND, Space
from fuzzy_gym.runtime.tables import Sloped

MAX_ACTIONS = 256
# Units that move faster than the weights that read them find their places sooner.
HIDDEN_GAIN = 2.5
# Beside hundreds of noisy weights, the few deviations would get little of each step.
DEVIATION_GAIN = 3.5
# Without it most of a robot's means drift far past their limits, and its gait stops improving.
PULL = 0.03


@kernel(fastmath=REORDER)
def _explore(
    first: np.ndarray,
    last: np.ndarray,
    deviation: np.ndarray,
    features: np.ndarray,
    noise: np.ndarray,
) -> np.ndarray:
    """A `Gaussian` draw, compiled as it runs at every step. A linear one ignores `first`."""
    outputs, width = noise * deviation, features.shape[1]
    inputs = np.ones(last.shape[1])
    n_units = len(inputs) - width - 1
    for env in range(len(features)):
        for feature in range(width):
            inputs[n_units + feature] = features[env, feature]
        for unit in range(n_units):
            total = 0.0
            for i in range(width + 1):
                total += first[unit, i] * inputs[n_units + i]
            inputs[unit] = max(total, 0.0)
        for output, i in np.ndindex(last.shape):
            outputs[env, output] += last[output, i] * inputs[i]
    return outputs


class NaturalActorCritic(OnlineAgent):
    """Learns a policy of tens to hundreds of numbers for Box actions, by natural gradient.

    The policy is one ReLU layer beside a linear bypass, and takes features in any units.
    Deviations are shares of half of each action's range, or in its units if a bound is missing.

    Args:
        policy: "MlpPolicy".
        env: An id, an environment or a VecEnv.
        gamma: The discount. By default 0.99, or 0.995 once episodes terminate after more than
            200 steps, and at most T / (T + 2) under a time limit T.
        learning_rate: The KL divergence of a usual update: a number, "lin_0.02" for one that falls
            to 0, or a function of the remaining progress, which goes from 1 to 0. Weak evidence
            takes less, and many falls under a single action up to four times as much.
        gae_lambda: 0 trusts the critic and 1 the measured rewards. By default gamma ** 4.
        n_units: ReLU units. 0 gives a linear policy.
        batch_size: The steps between updates, over all environments.
        initial_deviation: The noise at the start. It is then learned, and never exceeds this.
        final_deviation: The most noise at the end of a run, or sooner if noise makes falls pay.
        damping: More keeps the policy smoother along directions that the states barely show.
        stats_window_size: The episodes that logged means are taken over.
        tensorboard_log: A folder for TensorBoard's logs.
        verbose: 1 prints progress.
        seed: Decides the agent and the environment's episodes.
        device: Ignored: the policy is always on the CPU.

    Raises:
        FuzzyGymError: For an unknown keyword, a value out of range, or actions that are no Box.

    Examples:
        >>> model = NaturalActorCritic("MlpPolicy", "Pendulum-v1", seed=0).learn(5_000)
        >>> model.predict([1.0, 0.0, 0.0], deterministic=True)[0].shape
        (1,)
    """

    policy_name = "MlpPolicy"
    settings_class = NaturalSettings
    settings: NaturalSettings
    head: Continuous

    @checked
    def __init__(
        self,
        policy: str,
        env: GymEnv | str | None,
        *,
        gamma: float | None = None,
        learning_rate: float | str | Schedule = NaturalSettings.learning_rate,
        gae_lambda: float | None = None,
        n_units: int = NaturalSettings.n_units,
        batch_size: int = NaturalSettings.batch_size,
        initial_deviation: float = NaturalSettings.initial_deviation,
        final_deviation: float = NaturalSettings.final_deviation,
        damping: float = NaturalSettings.damping,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(**arguments(locals()))

    @property
    def gamma(self) -> float:
        """The discount in use."""
        return self._longest.discount if self.settings.gamma is None else self.settings.gamma

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, None]:
        """The mean action for one observation or a batch; unless `deterministic`, with noise.

        Args:
            observation: One observation as the agent's environment gives it, or a batch.
            state: Ignored: it has no memory.
            episode_start: Ignored.
            deterministic: Leave out the exploration.
            action_masks: Must be None.

        Returns:
            Actions (..., *action shape), and None.

        Raises:
            FuzzyGymError: The observation is not finite, or does not fit.
        """
        outputs = self.policy.outputs(self._raw_features(observation))
        if not deterministic:
            outputs = self._sampling_rng.normal(outputs, self._gaussian.deviation)
        return self.head.act(outputs, action_masks), None

    def to_policy(self) -> Policy:
        *hidden, last = self._gaussian.mean.matrices
        table = Sloped(Numbers.of(last[None, :, -1]), Numbers.of(last[None, :, :-1]))
        weights = tuple(Numbers.of(matrix[:, :-1]) for matrix in hidden)
        biases = tuple(Numbers.of(matrix[:, -1]) for matrix in hidden)
        layers = Layers(self.n_features, weights, biases, bypass=True) if hidden else None
        return Policy(self.space, Whole(last.shape[1] - 1), table, self.head, layers)

    def _head_for(self, actions: Space) -> Continuous:
        require(actions.kind == "box", "NaturalActorCritic needs Box actions; use AdaptiveFCDRL")
        require(
            actions.size <= MAX_ACTIONS,
            f"{actions.size:,} actions are past NaturalActorCritic's limit of {MAX_ACTIONS}",
        )
        return Continuous(actions, bool(np.abs([actions.low, actions.high]).max() < NO_BOUND))

    def _setup_model(self) -> None:
        settings, n_outputs = self.settings, self.head.n_outputs
        hidden = [settings.n_units] if settings.n_units else []
        network = Network.initial(self.n_features, hidden, n_outputs, self.rng)
        self._start_from(Gaussian(network, np.full(n_outputs, settings.initial_deviation)))
        self._longest, self._n_updates = Longest(), 0
        self._start_episodes()

    def _start_from(self, policy: Gaussian) -> None:
        self._gaussian, self._experience, self._bonus = policy, Experience(), SurvivalBonus()
        self._fallbacks: deque[Gaussian] = deque(maxlen=KEPT_BATCHES)

    def _start_episodes(self) -> None:
        self._rows: list[tuple[np.ndarray, ...]] = []
        self._times = np.zeros(self.n_envs, np.int64)

    def _act(self, features: np.ndarray, masks: np.ndarray) -> np.ndarray:
        if not self._rows:
            n_rows = -(-self.settings.batch_size // self.n_envs)
            self._noise = self.rng.standard_normal((n_rows, self.n_envs, self.head.n_outputs))
            self._kl = self.step_size
        matrices, noise = self._gaussian.mean.matrices, self._noise[len(self._rows)]
        return _explore(matrices[0], matrices[-1], self._gaussian.deviation, features, noise)

    def _observe(
        self,
        features: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_features: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        next_masks: np.ndarray,
    ) -> None:
        self._rows.append((features, rewards, next_features, terminated, truncated, next_masks))
        if len(self._rows) == len(self._noise):
            self._update()

    def _update(self) -> None:
        rows, self._rows = self._rows, []
        steps, truncated = stretches(rows, self._times, self._longest)
        noise = np.concatenate(self._noise.swapaxes(0, 1))
        is_too_dear = False
        if self._longest.latest_end:
            straying = self._gaussian.straying(steps.features[:, :-1], noise, self.head.limits)
            is_too_dear = is_noise_too_dear(steps.rewards, straying)
            steps = self._bonus.added(steps, self.gamma, self._current_progress_remaining)
        if self._fallbacks and self._experience.is_runaway(steps):
            # Noise has no visible effect on states so large, so no gradient would lead back.
            self._gaussian = self._fallbacks[0]
            self._fallbacks.clear()
        else:
            self._step(steps, truncated, noise)
        deviation = self.settings.allowed_deviation(
            self._gaussian.deviation, self._current_progress_remaining, is_too_dear
        )
        self._gaussian = replace(self._gaussian, deviation=deviation)

    def _step(self, steps: Transitions, truncated: np.ndarray, noise: np.ndarray) -> None:
        settings, discount, timed = self.settings, self.gamma, self._longest.ends_on_time
        trace_decay = settings.trace_decay(discount)
        advantages = self._experience.advantages(
            steps, truncated, discount, trace_decay, timed, self.rng
        )
        features = steps.features[:, :-1]
        policy = self._gaussian if self._n_updates else self._placed_among(features)
        # A batch may be one episode. Earlier states, with no advantage, hold the policy in place
        # where that episode did not go.
        earlier = self._experience.recent_features()
        self._gaussian = natural_step(
            policy,
            np.vstack([features, earlier]),
            np.vstack([noise, self.rng.standard_normal((len(earlier), noise.shape[1]))]),
            np.append(advantages - advantages.mean(), np.zeros(len(earlier))),
            kl=self._kl * share_of_step(steps, discount, self._longest.length, noise.shape[1]),
            damping=settings.damping,
            limits=self.head.limits,
            pull=PULL,
            deviation_gain=DEVIATION_GAIN,
            hidden_gain=HIDDEN_GAIN,
        )
        self._fallbacks.append(policy)
        self._n_updates += 1

    def _placed_among(self, features: np.ndarray) -> Gaussian:
        """The first policy, with each unit in the features' own units and bent at a seen state.

        Nothing reads the units yet, so its actions are unchanged.
        """
        *hidden, last = self._gaussian.mean.matrices
        for index, matrix in enumerate(hidden):
            weights = matrix[:, :-1] * inverse_spread(features)
            bends = self.rng.choice(features, len(weights))
            hidden[index] = np.c_[weights, -np.vecdot(weights, bends)]
        return replace(self._gaussian, mean=replace(self._gaussian.mean, matrices=(*hidden, last)))

    def _diagnostics(self) -> dict[str, float]:
        deviation = float(self._gaussian.deviation.mean())
        return {"std": deviation, "gamma": self.gamma, "n_updates": self._n_updates}

    def _state(self) -> Tree:
        return {
            "matrices": list(self._gaussian.mean.matrices),
            "deviation": self._gaussian.deviation,
            "longest": list(astuple(self._longest)),
            "n_updates": self._n_updates,
        }

    def _restore(self, state: Tree) -> None:
        mean = self._gaussian.mean
        pairs = zip(state["matrices"], mean.matrices, strict=True)
        matrices = tuple(saved_array(saved, np.float64, *own.shape) for saved, own in pairs)
        deviation = saved_array(state["deviation"], np.float64, self.head.n_outputs)
        longest, n_updates = Longest(*map(int, state["longest"])), int(state["n_updates"])
        require(deviation.min() > 0 and longest.length >= 0, "the saved policy is malformed")
        self._start_from(Gaussian(replace(mean, matrices=matrices), deviation))
        self._longest, self._n_updates, self._rows = longest, n_updates, []
