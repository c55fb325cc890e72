"""One-layer recurrent cells. Every module in this folder is imported, and so registers its own."""

from importlib import import_module
from pkgutil import iter_modules

from lm_dynamics.models.cells.base import CELLS, Cell, Gates, State

__all__ = ["CELLS", "Cell", "Gates", "State"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
