"""The list of analyses. Each is a folder, and nothing outside this package imports one."""

from importlib import import_module
from typing import TYPE_CHECKING

from pydantic import field_validator

from lm_dynamics.pipeline.analysis import Analysis, with_parts
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.pipeline.settings import PipelineSettings

# In the order in which they run and are reported. Each follows those whose tables it needs.
_FOLDERS = (
    "windows",
    "timescales",
    "context",
    "features",
    "directions",
    "carriers",
    "pairs",
    "effects",
    "connectivity",
    "ablation",
    "over_training",
    "readouts",
    "similarity",
    "concentration",
    "ngrams",
    "acquisition",
    "recall",
    "reading",
    "suites",
)
ANALYSES: list[Analysis] = [import_module(f"{__name__}.{name}").ANALYSIS for name in _FOLDERS]

if TYPE_CHECKING:
    _Parts = PipelineSettings
    _ProbeParts = SuiteSettings
else:
    _Parts = with_parts(PipelineSettings, ANALYSES)
    _ProbeParts = with_parts(SuiteSettings, ANALYSES)


class ProbeSettings(_ProbeParts):
    """What is measured during training, when, and on how much text."""


class AnalysisSettings(_Parts):
    """What an analysis measures, and how much of it. The presets are in conf/analysis."""

    @field_validator("function")
    @classmethod
    def _names_analyses(cls, function: tuple[str, ...] | str | None) -> object:
        names = [analysis.name for analysis in ANALYSES if analysis.is_function]
        if isinstance(function, tuple) and not set(function) <= set(names):
            raise ValueError(f"it should be `all`, or a list of: {', '.join(names)}")
        return function
