"""What a language model learns when, and how its memory is organised.

The names in `__all__` are the public interface; everything else may change. Each is imported when
it is first used, so that `import lm_dynamics` is instant and analysis never loads Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lm_dynamics.core.randomness import random_streams_kept

if TYPE_CHECKING:
    from lm_dynamics.api.analysis import analyze as analyze
    from lm_dynamics.api.callback import ProbeCallback as ProbeCallback
    from lm_dynamics.api.recorder import Recorder as Recorder
    from lm_dynamics.api.results import Results as Results
    from lm_dynamics.api.training import train as train
    from lm_dynamics.checkpoints.loading import load as load
    from lm_dynamics.core.errors import LMDynamicsError as LMDynamicsError
    from lm_dynamics.core.metrics import Row as Row
    from lm_dynamics.core.schema import Column as Column
    from lm_dynamics.core.schema import Table as Table
    from lm_dynamics.core.sections import Finding as Finding
    from lm_dynamics.core.sections import Plot as Plot
    from lm_dynamics.core.sections import Section as Section
    from lm_dynamics.measures.concentration import concentration as concentration
    from lm_dynamics.measures.logistic import fit_timescales as fit_timescales
    from lm_dynamics.measures.similarity import svcca as svcca
    from lm_dynamics.models.language_model import LanguageModel as LanguageModel
    from lm_dynamics.models.pairs import minimal_pairs as minimal_pairs
    from lm_dynamics.models.pairs import patch_pairs as patch_pairs
    from lm_dynamics.models.recurrent.cells import Cell as Cell
    from lm_dynamics.pipeline.analysis import Analysis as Analysis
    from lm_dynamics.pipeline.probes.probe_set import ProbeSet as ProbeSet
    from lm_dynamics.pipeline.stages import Job as Job
    from lm_dynamics.pipeline.stages import Stage as Stage

_HOMES = {
    "Analysis": "pipeline.analysis",
    "Cell": "models.recurrent.cells",
    "Column": "core.schema",
    "Finding": "core.sections",
    "Job": "pipeline.stages",
    "LMDynamicsError": "core.errors",
    "LanguageModel": "models.language_model",
    "Plot": "core.sections",
    "ProbeCallback": "api.callback",
    "ProbeSet": "pipeline.probes.probe_set",
    "Recorder": "api.recorder",
    "Results": "api.results",
    "Row": "core.metrics",
    "Section": "core.sections",
    "Stage": "pipeline.stages",
    "Table": "core.schema",
    "analyze": "api.analysis",
    "concentration": "measures.concentration",
    "fit_timescales": "measures.logistic",
    "load": "checkpoints.loading",
    "minimal_pairs": "models.pairs",
    "patch_pairs": "models.pairs",
    "svcca": "measures.similarity",
    "train": "api.training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with random_streams_kept():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
