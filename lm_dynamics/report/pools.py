"""What the sections of a comparison are given, and what they declare: folders pooled by seed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import comb, nan
from typing import Any

from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, Section
from lm_dynamics.core.tables import Files
from lm_dynamics.report.wording import MISSING, known

TRAINING, ANALYSED, BEYOND = "Training", "Analyses", "Beyond the papers"
"""The titles of the sections that several analyses add to."""
Reading = Callable[[Tables], Any]
"""One value of a folder, or None if it has none."""


@dataclass(frozen=True)
class Pool:
    """Folders of one kind whose settings differ only in seed."""

    kind: str
    label: str
    settings: dict[str, str]
    runs: dict[str, Tables]  # by folder

    @property
    def name(self) -> str:
        """Its label, less the number of runs."""
        return self.label.removesuffix(f" ({len(self.runs)} runs)")

    @property
    def first(self) -> Tables:
        return next(iter(self.runs.values()))

    def values(self, read: Reading) -> list[float]:
        return [value for run in self.runs.values() if known(value := read(run))]

    def mean(self, read: Reading) -> float:
        return sum(values) / len(values) if (values := self.values(read)) else nan

    def spread(self, read: Reading, form: Callable[[Any], str]) -> str:
        """The mean over the seeds, with their range."""
        if not (values := self.values(read)):
            return MISSING
        remarks = [f"{form(min(values))} to {form(max(values))}"] if len(set(values)) > 1 else []
        if len(values) < len(self.runs):
            remarks.append(f"{len(values)} of {len(self.runs)} runs")
        return form(sum(values) / len(values)) + (f" ({'; '.join(remarks)})" if remarks else "")


@dataclass(frozen=True)
class Comparison:
    pools: list[Pool]
    tables: Files = field(default_factory=dict)  # on the papers' claims

    def of(self, kind: str) -> list[Pool]:
        return [pool for pool in self.pools if pool.kind == kind]

    def probed(self) -> list[Pool]:
        """The training pools if any run was probed. Otherwise all, since an analysis may probe."""
        trained = self.of("training")
        layers = (key[1] for run in runs_of(trained) for key in run.metric_curves)
        return trained if any(layer is not None for layer in layers) else self.pools

    def asked(self, question: str) -> list[Pool]:
        """The analyses on which that question of the study was measured."""
        rows = self.tables.get("questions.csv")
        models = set() if rows is None else set(rows["model"][rows["claim"] == question])
        return [pool for pool in self.of("analysis") if pool.label in models]


def runs_of(pools: Sequence[Pool]) -> list[Tables]:
    return [run for pool in pools for run in pool.runs.values()]


Headlines = Mapping[str, tuple[Reading, Callable[[Any], str]]]
"""By name, a number of each folder and how it is written."""


@dataclass(frozen=True, kw_only=True)
class Compared(Section[Comparison]):
    """A section of a comparison. Those with one title are shown as one."""

    headlines: Headlines = field(default_factory=dict)
    """Its rows in the table of means, if its title is `TRAINING` or `ANALYSED`."""
    must_agree: Mapping[str, Reading] = field(default_factory=dict)
    """What the folders must share, by the warning's words if they do not."""


def for_each_pool(
    pools: Sequence[Pool], measure: str, name: str, read: Reading, form: Callable[[Any], str]
) -> Iterator[Finding]:
    """One number of each pool. So few seeds allow no ranking of pools."""
    for pool in pools:
        if values := pool.values(read):
            sentence = f"For {pool.label}, {name} is {pool.spread(read, form)}."
            yield Finding(sentence, measure, pool.mean(read), sample=len(values))


def ahead(values: Mapping[str, Sequence[float]]) -> tuple[str, bool] | None:
    """The one whose every seed is above every seed of the others, if there is one.

    With it comes whether each of the others has enough seeds that two equal models would come out
    so 5% of the time or less.
    """
    for name, own in values.items():
        others = [values[other] for other in values if other != name]
        if own and others and all(others) and min(own) > max(map(max, others)):
            return name, 2 / comb(len(own) + min(map(len, others)), len(own)) <= 0.05
    return None


def last_value(metric: str, group: str, control: str = "") -> Reading:
    """Of the top layer's curve."""
    return lambda run: next(iter(run.top_curve(metric, group, control).tail(1)), None)
