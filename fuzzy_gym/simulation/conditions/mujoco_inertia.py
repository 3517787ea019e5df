"""Whether MuJoCo's compiler took a body's inertia from its geoms.

The compiled model does not say. But it did if some masses for the geoms add up to the body's mass,
centre of mass and inertia, which those of an `<inertial>` element do not.
"""

import sys
from typing import Any

import numpy as np

_SOLIDS = ("sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh")
_ROUNDING = 1e-5  # a mesh's vertices are kept in float32


def inertia_follows_geoms(model: Any, body: int) -> bool:
    from scipy.optimize import nnls  # slow to import, and seldom needed

    mujoco = sys.modules["mujoco"]
    assets, bodies = [], []
    for geom in np.flatnonzero(model.geom_bodyid == body):
        kind = mujoco.mjtGeom(model.geom_type[geom]).name.removeprefix("mjGEOM_").lower()
        if kind not in _SOLIDS:
            continue
        shape = f'size="{_listed(model.geom_size[geom])}"'
        if kind == "mesh":
            assets.append(_mesh(model, model.geom_dataid[geom], f"m{geom}"))
            shape = f'mesh="m{geom}"'
        place = f'pos="{_listed(model.geom_pos[geom])}" quat="{_listed(model.geom_quat[geom])}"'
        bodies.append(f'<body><geom type="{kind}" {shape} {place} mass="1"/></body>')
    if not bodies or not model.body_inertia[body].any():
        return False
    alone = mujoco.MjModel.from_xml_string(
        f"<mujoco><asset>{''.join(assets)}</asset><worldbody>{''.join(bodies)}</worldbody></mujoco>"
    )
    centre = model.body_ipos[body]
    radius = np.sqrt(model.body_inertia[body].sum() / model.body_mass[body])
    parts = [_moments(alone, one, centre, radius) for one in range(1, alone.nbody)]
    _, residual = nnls(np.transpose(parts), _moments(model, body, centre, radius))
    return bool(residual < _ROUNDING)


def _moments(model: Any, body: int, centre: np.ndarray, length: float) -> np.ndarray:
    """For a unit of mass: 1, and the first and second moments about `centre`, in such lengths."""
    axes = np.empty((3, 3))
    sys.modules["mujoco"].mju_quat2Mat(axes.ravel(), model.body_iquat[body])
    principal = model.body_inertia[body] / model.body_mass[body] / length**2
    offset = (model.body_ipos[body] - centre) / length
    inertia = (axes * principal) @ axes.T + offset @ offset * np.eye(3) - np.outer(offset, offset)
    return np.r_[1, offset, inertia.ravel()]


def _mesh(model: Any, mesh: int, name: str) -> str:
    vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
    return f'<mesh name="{name}" vertex="{_listed(vertices)}" face="{_listed(faces)}"/>'


def _listed(values: np.ndarray) -> str:
    return " ".join(map(repr, values.ravel().tolist()))
