"""What a stage is, and the loop that runs the stages on each snapshot of a model."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lm_dynamics.checkpoints.check import model_facts
from lm_dynamics.core.errors import SettingError, warn
from lm_dynamics.core.outputs import SUMMARY
from lm_dynamics.core.progress import with_progress
from lm_dynamics.core.schema import Table
from lm_dynamics.core.summary import About, Record, TrialCounts
from lm_dynamics.core.tables import Files, plain
from lm_dynamics.models.arithmetic import release_memory
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.journal import Entry, Journal
from lm_dynamics.pipeline.material import Material
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.pipeline.swaps import draw_swaps
from lm_dynamics.pipeline.trials import TooFewTrialsError, Trial
from lm_dynamics.text.documents import Document

log = logging.getLogger(__name__)

_ORDER_PASSAGES, _ORDER_TOKENS = 10, 100

StageT = TypeVar("StageT", bound="Stage")
StageTables = Mapping[Table, Any]


@dataclass(frozen=True)
class Job:
    """What a stage is given: one snapshot, the text, and what earlier stages found in it.

    >>> class Slow(lm_dynamics.Stage):
    ...     needs = ("units.csv",)
    ...
    ...     def run(self, job):
    ...         slow = job.tables["units.csv"].query("speed == 'long'")
    ...         job.note(f"{len(slow)} units are long at step {job.step}.")
    ...         return {}
    >>> best = "runs/demo/checkpoints/best.ckpt"
    >>> results = lm_dynamics.analyze(best, preset="timescales", trials=10, custom_stages=[Slow()])
    >>> results.summary["notes"][-1]
    '... units are long at step ...'
    """

    model: LanguageModel
    material: Material
    plan: Plan
    steps: Sequence[int] = ()
    """Those of all the snapshots, if a series is analysed."""
    is_last: bool = True
    tables: Files = field(default_factory=dict)
    """This snapshot's tables so far, by file name."""
    summary: dict[str, Any] = field(default_factory=dict)
    """Stages add to it. The last snapshot's goes into summary.json."""
    stages: list["Stage"] = field(default_factory=list)
    """Those that were asked for, in order."""
    _journal: Journal = field(default_factory=Journal, repr=False)

    @property
    def documents(self) -> Sequence[Document]:
        return self.material.documents

    @property
    def trials(self) -> Sequence[Trial]:
        """Of the main condition: each has a `context`, a `shared` segment and `random_contexts`."""
        return self.material.conditions.main.trials

    @property
    def step(self) -> int:
        return self.model.origin.step or 0

    @property
    def held_at(self) -> str:
        """What a silenced unit is held at: `zero` or `mean`."""
        return self.plan.settings.ablate_to or self.model.network.ablates_to

    def stage(self, kind: type[StageT]) -> StageT:
        """An earlier stage, for what it has prepared."""
        return next(stage for stage in self.stages if isinstance(stage, kind))

    def record(self, record: Record) -> None:
        """Add to the summary. The last snapshot's goes into summary.json."""
        self.summary.update(record.entries())

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream that depends on the analysis's seed and on `purpose` alone."""
        return self.plan.rng(purpose)

    def note(self, sentence: str) -> None:
        """Tell the reader of the report something about the last snapshot's results."""
        if self.is_last:
            self.plan.note(sentence)

    def kept(self, name: str, measure: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """Numbers that a stage remembers of this snapshot. A resumed analysis reads them back."""
        key, file = f"step {self.step}: {name}", "kept.csv"
        if key not in self._journal.entries:
            self._journal.add(key, Entry({file: measure()}, {}, []))
        rows: pd.DataFrame = self._journal.entries[key].tables[file]
        return rows

    def timed(self, phase: str) -> AbstractContextManager[None]:
        """Count the block's seconds as `phase`, or for an earlier snapshot as `over_training`."""
        return self.plan.watch(phase if self.is_last else "over_training")


class Stage:
    """One analysis. A subclass declares its tables and writes `run`.

    >>> from lm_dynamics import Column, Stage, Table
    >>> class Norms(Stage):
    ...     columns = [Column("name", str, "the tensor"), Column("norm", float, "its length")]
    ...     table = Table("norms.csv", "The size of each weight tensor.", columns)
    ...     gives = (table,)
    ...
    ...     def run(self, job):
    ...         weights = job.model.network.state_dict().items()
    ...         return {self.table: [{"name": n, "norm": float(w.norm())} for n, w in weights]}
    >>> best = "runs/demo/checkpoints/best.ckpt"
    >>> lm_dynamics.analyze(best, preset="none", custom_stages=[Norms()]).norms.name[0]
    'embedding.weight'
    """

    needs: Sequence[str | Table] = ()
    """Any of `trials`, `readout` and `gate_weights`, and tables of earlier stages or their file
    names. If one is not to be had, the stage is left out, and the report says why."""
    gives: Sequence[Table] = ()
    """Of a table whose first column is `step`, every snapshot's rows are kept, and that column is
    filled in. Any other table is the last snapshot's."""
    every_snapshot: bool = False
    """Whether it runs on each snapshot of a series, in order of step, or only on the last."""
    remembers: bool = True
    """Whether it carries something from one snapshot to the next. If so, a resumed analysis of a
    series runs it again on every snapshot."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def prepare(self, job: Job) -> None:
        """Called with the last snapshot before any stage runs, so that bad input fails early."""

    def run(self, job: Job) -> StageTables:
        """Some or all of `gives`, each with its content."""
        raise NotImplementedError("a stage needs a method run(self, job)")


def run_stages(
    stages: Sequence[Stage],
    last: Job,
    earlier: Iterable[LanguageModel] = (),
    journal: Journal | None = None,
) -> Files:
    """Run the stages on each of the `earlier` snapshots, holding one at a time, and on the last.

    What `journal` holds is not worked out again, and the rest is added to it.
    """
    journal = journal or Journal()
    stages, last = prepare_stages(stages, last), replace(last, _journal=journal)
    if stages:
        last.record(About(order_gain=_order_gain(last)))
    by_step: defaultdict[Table, list[pd.DataFrame]] = defaultdict(list)
    try:
        for model in with_progress(earlier, len(last.steps) - 1, "The earlier snapshots"):
            job = replace(last, model=model, is_last=False, tables={}, summary={})
            number = job.steps.index(job.step) + 1 if job.steps else 1
            log.info("Step %s (snapshot %d of %d)", f"{job.step:,}", number, len(job.steps))
            _run([stage for stage in stages if stage.every_snapshot], job, by_step, journal)
            del job, model  # before the next one is loaded
        _run(stages, last, by_step, journal)
    finally:
        joined = {t.file: pd.concat(rows, ignore_index=True) for t, rows in by_step.items()}
        last.record(About(notes=last.plan.notes, seconds=last.plan.watch.seconds))
        journal.so_far = last.tables | joined | {SUMMARY.file: plain(last.summary)}
    return journal.so_far


def prepare_stages(stages: Sequence[Stage], last: Job) -> list[Stage]:
    """Those that can be run, each having read and checked its input."""
    last.record(model_facts(last.model, last.plan.state))
    last.record(About(kind="analysis", layer=last.plan.layer, snapshots=list(last.steps)))
    last.record(About(checkpoint_step=last.model.origin.step))
    for need, find_lack in _ABILITIES.items():
        needing = [stage for stage in stages if need in stage.needs]
        if needing and (lack := find_lack(last)):
            for stage in needing:
                _leave_out(stage, last, lack)
            stages = [stage for stage in stages if need not in stage.needs]
    for stage in stages:
        stage.prepare(last)
    return list(stages)


def _choose_trials(job: Job) -> str | None:
    """Why there are none, if the settings let the analysis go on without them."""
    try:
        with job.timed("trials"):
            counts = job.material.conditions.main.summary(job.model, job.plan)
        job.record(About(trials=TrialCounts.model_validate(counts)))
    except TooFewTrialsError as error:
        settings, text = job.plan.settings, job.material.text
        if settings.needs_map:
            raise
        if settings.require_map is None:
            if draw_swaps(text, job.model.network.max_context) is None:
                raise
            warn(f"There is no timescale map: {error}")
        return "the text has too few sentences that can be trials"
    return None


def _lacks_readout(job: Job) -> str | None:
    lack = "the model has no decoder, so it gives no probabilities"
    return None if job.model.network.readout else lack


def _lacks_gate_weights(job: Job) -> str | None:
    weights = job.model.network.gate_weights(job.plan.layer)
    return None if weights else "the model has no hidden-to-gate weights"


_ABILITIES = {
    "gate_weights": _lacks_gate_weights,
    "readout": _lacks_readout,
    "trials": _choose_trials,
}


def _leave_out(stage: Stage, job: Job, reason: str) -> None:
    sentence = f"The {stage.name} stage was left out: {reason}."
    job.record(About(left_out=About.of(job.summary).left_out | {stage.name: sentence}))
    job.note(sentence)


def _run(
    stages: Sequence[Stage], job: Job, by_step: dict[Table, list[pd.DataFrame]], journal: Journal
) -> None:
    for number, stage in enumerate(stages):
        files = [need.file if isinstance(need, Table) else need for need in stage.needs]
        if missing := [file for file in files if file not in (*job.tables, *_ABILITIES)]:
            _leave_out(stage, job, f"it needs {missing[0]}, which no earlier stage gave")
            continue
        key = f"step {job.step}, stage {number}: {stage.name}"
        is_repeated = stage.remembers and stage.every_snapshot and len(job.steps) > 1
        may_have_changed = stage.name in journal.asked.get("repeat", ())
        if key in journal.entries and not (is_repeated or may_have_changed):
            entry = journal.entries[key]
            job.summary.update(deepcopy(entry.summary))
            for sentence in entry.notes:
                job.plan.note(sentence)
        else:
            entry = Entry(_conformed(stage, job), plain(job.summary), list(job.plan.notes))
            journal.add(key, entry)
            release_memory(job.model.network)
        job.tables.update(entry.tables)
        for table in stage.gives:
            if table.names[:1] == ["step"] and table.file in entry.tables:
                by_step[table].append(entry.tables[table.file])


def _conformed(stage: Stage, job: Job) -> Files:
    tables = {}
    for table, content in stage.run(job).items():
        if table not in stage.gives:
            raise SettingError(
                f"the stage {stage.name} returned {table!r:.60}, which is not one of its "
                "`gives`.\nReturn a dict whose keys are the Tables that it declares."
            )
        if table.names[:1] == ["step"] and "step" not in (content := pd.DataFrame(content)):
            content = content.assign(step=job.step)
        tables[table.file] = table.conform(content)
    return tables


def _order_gain(job: Job) -> float | None:
    """Nats a token by which the model does better on the text than shuffled, or than a guess."""
    if (network := job.model.network).readout is None or not job.material.has_text:
        return None
    text = job.material.text
    passages = text.sample[:_ORDER_PASSAGES, :_ORDER_TOKENS]
    intact, shuffled = (
        float(network.score(rows, prefix=text.warmup).nanmean())
        for rows in (passages, job.rng("order").permuted(passages, axis=1))
    )
    return intact - max(shuffled, -float(np.log(len(job.model.vocabulary))))
