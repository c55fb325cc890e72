"""Scoring a model on a file that the user names, in one way during training and afterwards."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from lm_dynamics.core.downloads import CATALOGUE
from lm_dynamics.core.errors import warn
from lm_dynamics.core.metrics import Row, rows_table
from lm_dynamics.core.outputs import CONFIG, METRICS, SUMMARY
from lm_dynamics.core.schema import Table
from lm_dynamics.core.summary import About, Record
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.held_out import located
from lm_dynamics.pipeline.probes.interface import Probe, Probing, TableRows
from lm_dynamics.pipeline.probes.summary import ProbeRecord
from lm_dynamics.pipeline.probes.tagger_tasks import Skipped
from lm_dynamics.pipeline.stages import Job, Stage, StageTables


class Scorer(Protocol):
    """It depends on the file and the tokeniser, and not on weights, so all snapshots share it."""

    @property
    def about(self) -> Record:
        """What was read, with a `digest` of it."""

    def __call__(self, model: LanguageModel, /) -> Sequence[Row | TableRows]: ...


def as_probe(job: Probing, scorer: Scorer, record: Callable[..., ProbeRecord]) -> Probe:
    if job.model.network.readout is None:
        raise Skipped("the model has no decoder. Load it with its output layer.")
    job.record(record(**scorer.about.model_dump()))
    return lambda model, _: scorer(model)


class Scoring(Stage):
    needs = ("readout",)
    every_snapshot, remembers = True, False

    def __init__(self, scorer: Scorer, tables: Sequence[Table]) -> None:
        self._scorer, self.gives = scorer, (METRICS, *tables)

    @property
    def name(self) -> str:
        return self._scorer.about.key

    def prepare(self, job: Job) -> None:
        job.plan.expect(f"input of {self.name}=", self._scorer.about.model_dump())
        job.record(self._scorer.about)

    def run(self, job: Job) -> StageTables:
        with job.plan.watch(self.name):
            items = self._scorer(job.model)
        metrics = [item for item in items if isinstance(item, Row)]
        tables = dict(item for item in items if isinstance(item, TableRows))
        return {METRICS: rows_table(metrics, job.step, job.model.origin.tokens), **tables}


def probed_file(job: Job, name: str, path: str | None) -> str | None:
    """The value of `probes.NAME`. One that the run lends is looked for where the run began."""
    run = job.material.training
    if not path or (run.read(CONFIG) or {}).get("probes", {}).get(name) != path:
        return path
    if any(path in names for kind, names in CATALOGUE.items() if kind == name):
        return path
    began_in = Path(About.of(run.read(SUMMARY) or {}).working_folder or "")
    for place in (located(path, began_in), located(path)):
        if place and place.exists():
            return str(place)
    warn(f"The run's probes.{name}={path} is not found, and is left out. Name it: {name}=PATH")
    return None
