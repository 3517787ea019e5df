"""Changing a compiled MuJoCo model so that it is the one that the edited XML would give.

Only the fields listed here can be changed. Each is either read as it stands at every step, or has
consequences that `ModelEdit.recompile` works out. See "mjModel changes" in MuJoCo's manual.
"""

import copy
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, partial
from typing import Any

import numpy as np

from fuzzy_gym.runtime.errors import FuzzyGymError, require
from fuzzy_gym.simulation.conditions import attributes
from fuzzy_gym.simulation.conditions.attributes import Steps
from fuzzy_gym.simulation.environment.object_graph import reachable
from fuzzy_gym.simulation.environment.wrapper_stack import Env

# The compiler turns each flag on where its range is given.
_FLAG_OF_RANGE = {
    "jnt_range": "jnt_limited",
    "jnt_actfrcrange": "jnt_actfrclimited",
    "tendon_range": "tendon_limited",
    "actuator_ctrlrange": "actuator_ctrllimited",
    "actuator_forcerange": "actuator_forcelimited",
    "actuator_actrange": "actuator_actlimited",
}
_SETTABLE = (
    *_FLAG_OF_RANGE,
    *_FLAG_OF_RANGE.values(),
    *("opt.*", "*_solref*", "*_solimp*", "*_user", "*_rgba", "key_*", "numeric_data"),
    *("body_mass", "body_inertia", "body_gravcomp", "dof_armature", "dof_frictionloss"),
    *("dof_damping", "jnt_stiffness", "jnt_margin", "qpos_spring", "eq_active0"),
    *("geom_friction", "geom_solmix", "geom_condim", "geom_priority", "pair_friction"),
    *("tendon_stiffness", "tendon_damping", "tendon_frictionloss", "tendon_lengthspring"),
    *("actuator_gear", "actuator_gainprm", "actuator_biasprm", "actuator_dynprm", "sensor_cutoff"),
)
# These move bounding volumes and frames. In this version `mj_setConst` is known to follow them.
_PLACEMENTS, _PLACEMENTS_SINCE = ("body_pos", "body_ipos", "site_pos"), 4_002_000
_ASSETS = ("mesh_", "tex_", "skin_", "oct_", "hfield_data")  # large, and no edit changes them
_SOLIDS = ("sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh")
_ROUNDING = 1e-5  # a mesh's vertices are kept in float32
_EDIT_THE_XML = "Edit the XML, and choose that file with env_kwargs"


def is_model(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("mujoco"), "MjModel", ()))


def path_to_model(holder: Any, steps: Steps) -> Steps | None:
    """The part of the path that leads to a model, if it goes on into one."""
    starts = (steps[:end] for end in range(1, len(steps)))
    return next((start for start in starts if is_model(attributes.read(holder, start))), None)


def require_no_view_of_model(env: Env, steps: Steps) -> None:
    """Refuse a path that reaches one of a model's arrays without leading through the model."""
    members = (attributes.read(env.unwrapped, steps[: end + 1]) for end in range(len(steps)))
    arrays = [member for member in members if isinstance(member, np.ndarray)]
    for path, model, _ in reachable(env, code=False) if arrays else ():
        for name in _field_names() if is_model(model) else ():
            require(
                not np.may_share_memory(arrays[0], _get(model, name)),
                f"it is part of a MuJoCo model. Write it as {path.partition('.')[2]}.{name}",
            )


def written_entries(env: Any, steps: Steps, model: Any) -> dict[str, np.ndarray]:
    """For each field that the path writes to, a mask of the entries. They must be settable."""
    before, nominal = _fields(model, assets=True), copy.copy(attributes.read(env, steps))
    require(
        isinstance(nominal, int | float | np.generic | np.ndarray), "is not a number or an array"
    )
    # Writing another value shows which entries the path stands for, however it is spelled.
    other = (np.asarray(nominal) == 0).astype(np.asarray(nominal).dtype)
    attributes.write(env, steps, other if isinstance(nominal, np.ndarray) else other.item())
    entries = {name: _get(model, name) != value for name, value in before.items()}
    attributes.write(env, steps, nominal)
    entries = {name: mask for name, mask in entries.items() if np.any(mask)}
    for name, mask in entries.items():
        require(
            _is_settable(model, name, mask),
            f"MuJoCo works other values out from {name} when it compiles the model, or that from "
            f"others. {_EDIT_THE_XML}",
        )
    return entries


@dataclass(frozen=True, eq=False)
class ModelEdit:
    """What must follow once some entries of the model at `steps` have been written.

    Attributes:
        fields: The names of the fields that are written.
        solids: The bodies whose inertia grows with their mass, since it comes from their geoms.
        servos: Each actuator whose `kp` or `kv` is set, and the column of its bias that repeats it.
        ranges: For each field of ranges, the rows that were not given in the XML and now are.
    """

    steps: Steps
    fields: list[str]
    solids: list[int]
    servos: list[tuple[int, int]]
    ranges: dict[str, np.ndarray]

    @classmethod
    def of(cls, steps: Steps, model: Any, entries: Mapping[str, np.ndarray]) -> "ModelEdit":
        """From the masks of `written_entries`. Entries that the condition sets stay as set."""

        def written(name: str) -> np.ndarray:
            return entries.get(name, np.zeros(getattr(model, name).shape, bool))

        reweighed = np.flatnonzero(written("body_mass") & ~written("body_inertia").any(axis=1))
        gains, biases = model.actuator_gainprm[:, :1], model.actuator_biasprm
        is_repeated = (biases == -gains) & (gains != 0) & ~written("actuator_biasprm")
        is_repeated &= written("actuator_gainprm")[:, :1]
        is_position = biases[:, 1] != 0
        servos = [(row, 1 if position else 2) for row, position in enumerate(is_position)]
        ranges = {
            name: mask.any(axis=1) & ~getattr(model, name).any(axis=1)
            for name, mask in entries.items()
            if name in _FLAG_OF_RANGE and _FLAG_OF_RANGE[name] not in entries
        }
        solids = [body for body in reweighed.tolist() if _inertia_follows_geoms(model, body)]
        servos = [entry for entry in servos if is_repeated[entry]]
        return cls(steps, list(entries), solids, servos, ranges)

    def snapshot(self, env: Any, undo: ExitStack) -> dict[str, Any]:
        """Copy the fields before anything is written, and have `undo` restore them."""
        model = attributes.read(env, self.steps)
        before = _fields(model, assets=False)
        attributes.restore_once(id(model), partial(_restore, model, before), undo)
        return before

    def recompile(self, env: Any, before: Mapping[str, Any]) -> None:
        """Work out what the compiler would, given the `snapshot` from before the edit."""
        model, mujoco = attributes.read(env, self.steps), sys.modules["mujoco"]
        for body in self.solids:
            model.body_inertia[body] *= model.body_mass[body] / before["body_mass"][body]
        for actuator, column in self.servos:
            model.actuator_biasprm[actuator, column] = -model.actuator_gainprm[actuator, 0]
        for name, rows in self.ranges.items():
            getattr(model, _FLAG_OF_RANGE[name])[rows] = getattr(model, name)[rows].any(axis=1)
        _require_valid(model, before)
        try:
            mujoco.mj_setConst(model, mujoco.MjData(model))  # it overwrites the data it is given
        except mujoco.FatalError as error:
            raise FuzzyGymError(f"MuJoCo cannot follow it ({error}). {_EDIT_THE_XML}") from None


def _is_settable(model: Any, name: str, mask: np.ndarray) -> bool:
    mujoco = sys.modules["mujoco"]
    if model.ntendon and name in ("qpos_spring", "body_pos", "site_pos"):
        return False  # a tendon's length at rest was measured in the compiled pose
    free_bodies = model.jnt_bodyid[model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)]
    if name == "body_pos" and mask[free_bodies].any():
        return False  # it was copied to `qpos0`, and from there to the environment's start
    if name in _PLACEMENTS:
        return bool(mujoco.mj_version() >= _PLACEMENTS_SINCE)
    return any(fnmatch(name, pattern) for pattern in _SETTABLE)


def _require_valid(model: Any, before: Mapping[str, Any]) -> None:
    """Refuse what the compiler would refuse."""
    mass, inertia = model.body_mass, model.body_inertia
    reweighed = mass != before["body_mass"]
    require(np.all(mass[reweighed] > 0), "a mass must be above 0")
    moments = inertia[(inertia != before["body_inertia"]).any(axis=1)]
    require(
        np.all(moments > 0) and np.all(2 * moments.max(axis=1) <= moments.sum(axis=1) * (1 + 1e-9)),
        "no body has such an inertia: each moment is above 0, and at most the other two together",
    )
    for name in _FLAG_OF_RANGE.keys() & before.keys():
        rows = getattr(model, name)[(getattr(model, name) != before[name]).any(axis=1)]
        require(
            np.all((rows[:, 0] < rows[:, 1]) | ~rows.any(axis=1)),
            f"each row of {name} is a lower bound and a higher one, as in [-1, 1]",
        )
    require(np.isin(model.geom_condim, (1, 3, 4, 6)).all(), "condim must be 1, 3, 4 or 6")


def _restore(model: Any, before: Mapping[str, Any]) -> None:
    for name, value in before.items():
        if isinstance(value, np.ndarray):
            if (now := _get(model, name)).tobytes() != value.tobytes():
                now[...] = value
        elif _get(model, name) != value:
            attributes.write(model, tuple(name.split(".")), value)


def _fields(model: Any, assets: bool) -> dict[str, Any]:
    """A copy of every number in the model."""
    names = [name for name in _field_names() if assets or not name.startswith(_ASSETS)]
    values = ((name, _get(model, name)) for name in names)
    return {
        name: value.copy() if isinstance(value, np.ndarray) else value
        for name, value in values
        if isinstance(value, int | float) or (isinstance(value, np.ndarray) and value.size)
    }


def _get(model: Any, name: str) -> Any:
    group, _, member = name.rpartition(".")
    return getattr(getattr(model, group) if group else model, member)


@cache
def _field_names() -> list[str]:
    mujoco = sys.modules["mujoco"]
    groups = {"": mujoco.MjModel, "opt.": mujoco.MjOption, "stat.": mujoco.MjStatistic}
    return [
        prefix + name
        for prefix, kind in groups.items()
        for name in dir(kind)
        if name[0] != "_" and isinstance(getattr(kind, name), property)
    ]


def _inertia_follows_geoms(model: Any, body: int) -> bool:
    """Whether MuJoCo's compiler took the body's inertia from its geoms.

    The compiled model does not say. But it did if some masses for the geoms add up to the body's
    mass, centre of mass and inertia, which those of an `<inertial>` element do not.
    """
    from scipy.optimize import nnls  # slow to import, and seldom needed

    mujoco = sys.modules["mujoco"]
    assets, bodies = [], []
    for geom in np.flatnonzero(model.geom_bodyid == body):
        kind = mujoco.mjtGeom(model.geom_type[geom]).name.removeprefix("mjGEOM_").lower()
        if kind not in _SOLIDS:
            continue
        shape = f'size="{_xml_numbers(model.geom_size[geom])}"'
        if kind == "mesh":
            assets.append(_mesh_xml(model, model.geom_dataid[geom], f"m{geom}"))
            shape = f'mesh="m{geom}"'
        position, rotation = _xml_numbers(model.geom_pos[geom]), _xml_numbers(model.geom_quat[geom])
        place = f'pos="{position}" quat="{rotation}"'
        bodies.append(f'<body><geom type="{kind}" {shape} {place} mass="1"/></body>')
    if not bodies or not model.body_inertia[body].any():
        return False
    geoms = mujoco.MjModel.from_xml_string(
        f"<mujoco><asset>{''.join(assets)}</asset><worldbody>{''.join(bodies)}</worldbody></mujoco>"
    )
    centre = model.body_ipos[body]
    radius = np.sqrt(model.body_inertia[body].sum() / model.body_mass[body])
    parts = [_moments(geoms, part, centre, radius) for part in range(1, geoms.nbody)]
    _, residual = nnls(np.transpose(parts), _moments(model, body, centre, radius))
    return bool(residual < _ROUNDING)


def _moments(model: Any, body: int, centre: np.ndarray, length: float) -> np.ndarray:
    """The moments of order 0 to 2 about `centre`, per unit of mass and in units of `length`."""
    axes = np.empty((3, 3))
    sys.modules["mujoco"].mju_quat2Mat(axes.ravel(), model.body_iquat[body])
    principal = model.body_inertia[body] / model.body_mass[body] / length**2
    offset = (model.body_ipos[body] - centre) / length
    inertia = (axes * principal) @ axes.T + offset @ offset * np.eye(3) - np.outer(offset, offset)
    return np.r_[1, offset, inertia.ravel()]


def _mesh_xml(model: Any, mesh: int, name: str) -> str:
    vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
    return f'<mesh name="{name}" vertex="{_xml_numbers(vertices)}" face="{_xml_numbers(faces)}"/>'


def _xml_numbers(values: np.ndarray) -> str:
    return " ".join(map(repr, values.ravel().tolist()))
