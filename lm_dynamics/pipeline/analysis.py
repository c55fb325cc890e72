"""What an analysis declares. The pipeline, the report and the docs know nothing else of it."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar

from lm_dynamics.core.outputs import COMMON_TABLES, TRAINING_FAMILIES
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.core.schema import Table
from lm_dynamics.core.settings import Group, Settings
from lm_dynamics.core.summary import Record

if TYPE_CHECKING:
    from lm_dynamics.core.results import Tables
    from lm_dynamics.core.sections import Section
    from lm_dynamics.pipeline.claims import ClaimPart, Followed, Gate
    from lm_dynamics.pipeline.probes.interface import Probe, Probing
    from lm_dynamics.pipeline.stages import Job, Stage

Part = TypeVar("Part")


@dataclass(frozen=True)
class LiveProbe:
    """What an analysis adds to metrics.csv at each probed step of a run or a series."""

    name: str
    """As a warning calls it, if it is skipped."""
    prepare: "Callable[[Probing], Probe | None] | str"
    """Gives the probe, or None if it is not wanted. It raises `Skipped` if it would mislead."""
    families: Mapping[str, Sequence[str]]
    """Its metrics, under the names that begin their keys in W&B."""
    _: KW_ONLY
    place: float = inf
    """Probes are prepared and run in this order, and then in that of the analyses."""
    follows: str = ""
    """The name of an earlier probe whose readings it watches. Other probes run side by side."""
    controls: Sequence[str] = ()
    """A step that a run recorded without one of these is measured again."""
    tables: Sequence[Table] = ()
    """Those that it adds rows to at each step. The first column of each is `step`."""
    has_tables: bool = True
    """False if some models give no rows of them."""
    has_stage: bool = False
    """Whether it runs only during training, since a stage measures the same in an analysis."""

    @property
    def metrics(self) -> list[str]:
        return [metric for metrics in self.families.values() for metric in metrics]


@dataclass(frozen=True)
class Logged:
    """What W&B gets of an analysis, beside its figures and its part of metrics.csv."""

    tables: Sequence[Table] = ()
    only: Mapping[str, Any] = field(default_factory=dict)
    """The values that the logged rows of those tables have."""
    histograms: Sequence[tuple[Table, str, Sequence[str]]] = ()
    """A table, the start of its keys, and columns. It gets one for each layer, and each step."""
    series: "Callable[[Tables], Iterable[tuple[int, str, float]]]" = lambda _: ()
    """The step, key and value of each point of its curves."""
    numbers: "Callable[[Tables], dict[str, Any]]" = lambda _: {}
    """What joins the numbers of summary.json."""
    curves: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By section of the dashboard, each panel's title and the pattern of the keys that it draws."""
    panels: Sequence[str] = ()
    """The keys of its figures and tables that the dashboard shows."""


@dataclass(frozen=True)
class Analysis:
    """All that is particular to one analysis. Yours needs a name, stages and sections.

    >>> class Weights(lm_dynamics.Stage):
    ...     gives = (lm_dynamics.Table("weights.json", "How many weights the model has."),)
    ...
    ...     def run(self, job):
    ...         count = sum(weight.numel() for weight in job.model.network.parameters())
    ...         return {self.gives[0]: {"count": count}}
    >>> def findings(results):
    ...     count = results.weights["count"]
    ...     yield lm_dynamics.Finding(f"It has {count} weights.", "weights", count)
    >>> section = lm_dynamics.Section("Size", findings=findings, question="How large is it?")
    >>> size = lm_dynamics.Analysis("size", [Weights()], [section])
    >>> best = "runs/demo/checkpoints/best.ckpt"
    >>> lm_dynamics.analyze(best, preset="none", custom_stages=[size]).findings()[0]
    'It has ... weights.'

    A part may be given by name, as `module:attribute`. It is then imported when it is needed, so
    that settings are checked without matplotlib, and reports are drawn without torch.
    """

    name: str
    stages: "Sequence[Stage] | Callable[[Job], Iterable[Stage]] | str" = ()
    """Or a function that gives those that the job asks for."""
    sections: "Sequence[Section[Any]] | str" = ()
    """Its part of a folder's report."""
    _: KW_ONLY
    probe: LiveProbe | None = None
    tables: Sequence[Table] = ()
    derived: "Callable[[Tables], dict[str, Any]] | str" = lambda _: {}
    """By file, its tables that follow from others. They are made whenever a report is."""
    records: Sequence[type[Record]] = ()
    """Its parts of summary.json."""
    settings: Sequence[type[Settings]] = ()
    """Each joins the group that its `section` names."""
    is_function: bool = False
    """Whether `analysis.function` can name it."""
    of_units: bool = False
    """Whether every `unit` in its sections is of the studied site, and so may be a head."""
    compared: "Sequence[Section[Any]] | str" = ()
    """Its part of a comparison of folders."""
    claims: "Sequence[ClaimPart | Gate | Followed] | str" = ()
    """What the study can judge from its tables."""
    explorer: str = ""
    """The name of its `UnitView`: its part of the unit explorer."""
    logged: Logged | str = field(default_factory=Logged)
    """What W&B gets of it."""


def imported(part: Part | str) -> Part:
    with random_streams_kept():  # an import may draw from them
        return pkgutil.resolve_name(part) if isinstance(part, str) else part


def tables_of(analyses: Iterable[Analysis]) -> list[Table]:
    """Every table that a folder may hold."""
    return [*COMMON_TABLES, *(table for analysis in analyses for table in analysis.tables)]


def metric_families(analyses: Iterable[Analysis]) -> dict[str, str]:
    """The family of each built-in metric. Any other metric comes from a user's probe."""
    tables = [TRAINING_FAMILIES, *(each.probe.families for each in analyses if each.probe)]
    return {metric: name for table in tables for name in table for metric in table[name]}


def with_parts(shared: type[Group], analyses: Iterable[Analysis]) -> type[Group]:
    """One group of settings: the `shared` ones, and then each analysis's."""
    parts = [p for each in analyses for p in each.settings if p.section == shared.section]
    # Pydantic lists the fields of the last base first.
    return type(shared.__name__, (*parts[::-1], shared), {"__module__": shared.__module__})
