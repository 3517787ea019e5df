"""`load_teacher`: from whatever the user has to a `Teacher`."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fuzzy_gym.compression.teachers.base import Teacher
from fuzzy_gym.compression.teachers.environments import (
    choose_env,
    describe_input,
    recipe_of_run,
    wrapper_names,
)
from fuzzy_gym.compression.teachers.function import FunctionTeacher, function_in
from fuzzy_gym.compression.teachers.networks import NetworkTeacher, Preprocessor
from fuzzy_gym.compression.teachers.normalization import Statistics
from fuzzy_gym.compression.teachers.own import PolicyTeacher
from fuzzy_gym.compression.teachers.records import Provenance, RecordedReturn
from fuzzy_gym.compression.teachers.zoo import ZooRun, read_run
from fuzzy_gym.runtime.archive import is_archive, read_archive
from fuzzy_gym.runtime.errors import require
from fuzzy_gym.runtime.locating import find_model
from fuzzy_gym.runtime.policy import Policy, policy_in
from fuzzy_gym.runtime.spaces import Space
from fuzzy_gym.tasks.recipe import recipe_in
from fuzzy_gym.tasks.spaces import from_gymnasium, require_same_layout

_WITHOUT_VALUES = ("CompressedAgent", "Policy")
_GIVE_STATISTICS = (
    "Give the RL Zoo run folder that holds its vecnormalize.pkl, or that file with "
    "--vec-normalize (`vec_normalize` in Python)"
)


@dataclass
class _Found:
    """What a source holds. `normalized` is None where it cannot tell."""

    actor: Any
    family: str
    trained_in: Any = None
    normalized: bool | None = False
    statistics: Any = None
    gamma: float | None = None
    is_network: bool = False
    provenance: Provenance | None = None
    recorded_return: RecordedReturn | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def is_maskable(self) -> bool:
        return self.is_network and any(
            kind.__name__ == "MaskableActorCriticPolicy" for kind in type(self.actor).__mro__
        )


def load_teacher(
    source: Any,
    env: Any = None,
    *,
    env_kwargs: dict[str, Any] | None = None,
    vec_normalize: Any = None,
) -> Teacher:
    """Load an agent to be compressed. Nothing in a file is run.

    `source` is a Stable-Baselines3 model or zip, an RL Zoo run folder, one of our agents, files
    or policies, or a function from one raw observation to an action.

    `env` is an id, an Env, a VecEnv, a factory or a recipe; by default, the one that the teacher
    was trained in. `vec_normalize` is a `VecNormalize` or its saved file, where the source does
    not bring its own, or False to say that observations were not normalised.
    """
    if isinstance(source, Teacher):
        given = (env, env_kwargs or None, vec_normalize)
        require(all(value is None for value in given), "a loaded Teacher has its environment")
        return source
    found = _find(source, needs_env=env is None or isinstance(env, str))
    environment, env_notes = choose_env(env, env_kwargs, found.trained_in)
    with environment.make() as example:
        observations = from_gymnasium(example.observation_space)
        actions = from_gymnasium(example.action_space)
        wrappers = wrapper_names(example)
        require(
            not found.is_maskable or example.has_wrapper_attr("action_masks"),
            "a MaskablePPO teacher needs an environment with action_masks(), and this one has "
            "none. Wrap it as in training and pass it as `env` in Python",
        )
    notes = [*found.notes, *env_notes, describe_input(environment, wrappers, observations.size)]
    shared: dict[str, Any] = {
        "env": environment,
        "observation_space": observations,
        "action_space": actions,
        "family": found.family,
        "gamma": found.gamma,
        "provenance": found.provenance or _provenance(found),
        "recorded_return": found.recorded_return,
        "uses_masks": found.is_maskable or isinstance(found.actor, Policy),
    }
    actor = found.actor
    if found.is_network:
        from fuzzy_gym.compression.teachers.families import extract_networks

        networks = extract_networks(actor)
        saved = from_gymnasium(actor.observation_space), from_gymnasium(actor.action_space)
        _require_counting_from_zero(*saved)
        _require_same_spaces(*saved, observations, actions)
        statistics = _statistics(found, env, vec_normalize, wrappers, notes)
        preprocess = Preprocessor(observations, statistics)
        return NetworkTeacher(
            networks=networks, preprocess=preprocess, notes=tuple(notes), **shared
        )
    require(
        not vec_normalize, f"a {found.family} teacher takes raw observations, not vec_normalize"
    )
    if not isinstance(actor, Policy):
        function, keywords = function_in(actor)
        shared["uses_masks"] = "action_masks" in keywords
        return FunctionTeacher(function=function, keywords=keywords, notes=tuple(notes), **shared)
    _require_same_spaces(actor.observation_space, actor.action_space, observations, actions)
    has_values = found.family not in _WITHOUT_VALUES
    return PolicyTeacher(policy=actor, has_values=has_values, notes=tuple(notes), **shared)


def _provenance(found: _Found) -> Provenance:
    actor = found.actor
    if found.is_network:
        weights = (tensor.cpu().numpy() for tensor in actor.state_dict().values())
        return Provenance.of_weights(found.family, weights)
    if isinstance(actor, Policy):
        return Provenance.of_weights(found.family, (n.values for n in actor.constants().values()))
    return Provenance(getattr(actor, "__name__", type(actor).__name__))


def _find(source: Any, needs_env: bool) -> _Found:
    if isinstance(source, str | os.PathLike):
        return _find_on_disk(source, needs_env)
    if isinstance(source, Policy):
        return _Found(source, "Policy")
    if hasattr(source, "to_policy"):
        trained_in = getattr(source, "env", None) or getattr(source, "recipe", None)
        gamma = getattr(getattr(source, "settings", None), "gamma", None)
        return _Found(source.to_policy(), type(source).__name__, trained_in, gamma=gamma)
    if hasattr(source, "get_vec_normalize_env"):
        return _find_in_model(source)
    require(
        callable(source) or hasattr(source, "predict"),
        "a teacher is a Stable-Baselines3 model, a path, a fuzzy-gym agent or a function from an "
        f"observation to an action, not a {type(source).__name__}",
    )
    return _Found(source, "function")


def _find_in_model(model: Any) -> _Found:
    from fuzzy_gym.compression.teachers.families import refuse_own_acting

    refuse_own_acting(model, ["predict"])
    found = _Found(model.policy, type(model).__name__.replace("QRDQN", "QR-DQN"), is_network=True)
    found.gamma, found.statistics = getattr(model, "gamma", None), model.get_vec_normalize_env()
    found.recorded_return = RecordedReturn.of(info["r"] for info in model.ep_info_buffer or ())
    if model.env is not None and not getattr(model.env.unwrapped, "closed", False):
        found.trained_in = model.env
    # A loaded model has lost its VecNormalize, but an on-policy one still shows that it had one.
    found.normalized = model._last_original_obs is not None
    if hasattr(model, "replay_buffer"):
        found.normalized = False if model.replay_buffer and model.replay_buffer.size() else None
    return found


def _find_on_disk(path: str | os.PathLike[str], needs_env: bool) -> _Found:
    model = find_model(path, prefer_trained=True)
    file, run = model.file, read_run(model)
    found = _read_own_file(file) if is_archive(file) else _read_sb3_file(file, run)
    found.provenance = Provenance.of_file(file)
    if run and needs_env and found.trained_in is None:
        found.trained_in = recipe_of_run(run)
    if Path(path).expanduser().is_dir() and file.name == "best_model.zip":
        found.notes.append("The run has no final model, so best_model.zip is the teacher.")
    return found


def _read_own_file(path: Path) -> _Found:
    tree = read_archive(path)
    found = _Found(policy_in(tree, path), "Policy", recipe_in(tree))
    match tree.get("agent"):
        case {"class": str(family), "settings": {"gamma": float(gamma) | int(gamma)}}:
            found.family, found.gamma = family, gamma
        case {"class": str(family)}:
            found.family = family
    return found


def _read_sb3_file(path: Path, run: ZooRun | None) -> _Found:
    from fuzzy_gym.compression.teachers.sb3_zip import read_sb3_zip

    saved = read_sb3_zip(path)
    found = _Found(saved.policy, saved.family, is_network=True)
    found.gamma, found.normalized = saved.gamma, saved.normalized
    found.recorded_return = saved.recorded_return
    if run:
        found.statistics = run.statistics
        found.normalized = bool(saved.normalized) if run.normalized is None else run.normalized
    return found


def _statistics(
    found: _Found, env: Any, given: Any, wrappers: list[str], notes: list[str]
) -> Statistics | None:
    """The teacher's own statistics come before `env`'s, which may be an untrained copy."""
    if given is False:
        return None
    holder = given or found.statistics or _vec_normalize_in(env)
    if holder is None:
        require(
            not found.normalized,
            "the teacher was trained on normalised observations and its statistics are missing. "
            f"{_GIVE_STATISTICS}. If only rewards were normalised, pass vec_normalize=False",
        )
        if found.normalized is None:
            notes.append(
                f"A saved {found.family} model cannot show whether it was trained under "
                "VecNormalize. Raw observations are assumed: check the teacher's return."
            )
        return None
    if isinstance(holder, str | os.PathLike):
        statistics = Statistics.read(Path(holder).expanduser())
    else:
        require(_vec_normalize_in(holder), "vec_normalize must be a VecNormalize or its saved file")
        statistics = Statistics.of(_vec_normalize_in(holder))
    if statistics.moments:
        notes.append(
            "The teacher's VecNormalize statistics are folded in, so the student needs none."
        )
    return replace(statistics, stacked=holder is found.statistics or "FrameStack" in wrappers)


def _vec_normalize_in(env: Any) -> Any:
    # `vars`, because a VecEnvWrapper answers for the attributes of those inside it.
    while "venv" in getattr(env, "__dict__", ()):
        if "norm_obs" in vars(env):
            return env
        env = env.venv
    return None


def _require_counting_from_zero(*spaces: Space) -> None:
    require(
        not any(space.low[space.discrete].any() for space in spaces),
        "Stable-Baselines3 ignores the `start` of a discrete space, so this teacher misreads its "
        "environment. Shift the space to start at 0 with a wrapper, and train again",
    )


def _require_same_spaces(
    saved_observations: Space, saved_actions: Space, observations: Space, actions: Space
) -> None:
    require_same_layout("observations", saved_observations, observations)
    require_same_layout("actions", saved_actions, actions)
    require(
        np.allclose([saved_actions.low, saved_actions.high], [actions.low, actions.high]),
        f"the teacher's actions run from {saved_actions.low} to {saved_actions.high} and the "
        f"environment's from {actions.low} to {actions.high}; check the environment's wrappers",
    )
