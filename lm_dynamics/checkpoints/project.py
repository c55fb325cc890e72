"""What one project's checkpoints need that structure cannot tell. Each is a file in `projects/`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lm_dynamics.checkpoints import projects
from lm_dynamics.checkpoints.inventory import Inventory


@dataclass(frozen=True)
class Project:
    name: str
    recognises: Callable[[Inventory], bool]
    settings: Callable[[Inventory], dict[str, Any]] = lambda _found: {}
    """Values of `LoadSettings`, below the user's own. It may refuse the checkpoint instead."""
    by_id: Callable[[list[str]], list[str]] = list
    """From the tokens in the project's vocabulary file to the model's tokens, by id."""


UNKNOWN_PROJECT = Project("PyTorch", recognises=lambda _found: True)


def project_of(found: Inventory) -> Project:
    """The first module in `projects/` whose `PROJECT` recognises the checkpoint."""
    modules = pkgutil.iter_modules(projects.__path__, f"{projects.__name__}.")
    known = [importlib.import_module(module.name).PROJECT for module in modules]
    return next(project for project in [*known, UNKNOWN_PROJECT] if project.recognises(found))
