"""What an analysis declares. The pipeline, the report and the docs know nothing else of it."""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from lm_dynamics.core.outputs import COMMON_TABLES
from lm_dynamics.core.schema import Table
from lm_dynamics.core.settings import Settings
from lm_dynamics.core.summary import Record

if TYPE_CHECKING:
    from lm_dynamics.core.sections import Section
    from lm_dynamics.pipeline.claims import ClaimPart, Gate
    from lm_dynamics.pipeline.stages import Job, Stage

Part = TypeVar("Part")
Group = TypeVar("Group", bound=Settings)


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
    tables: Sequence[Table] = ()
    records: Sequence[type[Record]] = ()
    """Its parts of summary.json."""
    settings: Sequence[type[Settings]] = ()
    """Each joins the group that its `section` names."""
    is_function: bool = False
    """Whether `analysis.function` can name it."""
    compared: "Sequence[Section[Any]] | str" = ()
    """Its part of a comparison of folders."""
    claims: "Sequence[ClaimPart | Gate] | str" = ()
    """What the study can judge from its tables."""


def imported(part: Part | str) -> Part:
    return pkgutil.resolve_name(part) if isinstance(part, str) else part


def tables_of(analyses: Iterable[Analysis]) -> list[Table]:
    """Every table that a folder may hold."""
    return [*COMMON_TABLES, *(table for analysis in analyses for table in analysis.tables)]


def with_parts(shared: type[Group], analyses: Iterable[Analysis]) -> type[Group]:
    """One group of settings: the `shared` ones, and then each analysis's."""
    parts = [p for each in analyses for p in each.settings if p.section == shared.section]
    # Pydantic lists the fields of the last base first.
    return type(shared.__name__, (*parts[::-1], shared), {"__module__": shared.__module__})
