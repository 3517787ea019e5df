"""A saved policy, with the environment that its file describes."""

import os
from dataclasses import replace

from fuzzy_gym.runtime.archive import read_archive
from fuzzy_gym.runtime.policy import Policy, policy_in
from fuzzy_gym.tasks.recipe import EnvRecipe, recipe_in


def open_saved(
    path: str | os.PathLike[str], env_id: str | None = None
) -> tuple[Policy, EnvRecipe | None]:
    """The file's policy and environment. Another id keeps the saved wrappers and arguments."""
    tree = read_archive(path)
    recipe = recipe_in(tree)
    if env_id is not None:
        recipe = replace(recipe, id=env_id) if recipe else EnvRecipe(env_id)
    return policy_in(tree, path), recipe
