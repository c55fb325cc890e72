"""All the probes of a run, prepared once, and the stages that run them after training."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, starmap
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lm_dynamics.core.downloads import resolve
from lm_dynamics.core.errors import CheckpointError, SettingError, warn
from lm_dynamics.core.metrics import TRAINING_METRICS, Row, rows_table
from lm_dynamics.core.outputs import CONFIG, METRICS, SUMMARY, WORDS
from lm_dynamics.core.results import MARKS
from lm_dynamics.core.schema import Table
from lm_dynamics.core.tables import plain
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe, imported
from lm_dynamics.pipeline.material import Training
from lm_dynamics.pipeline.probes.interface import (
    CustomProbe,
    Probe,
    Probing,
    TableRows,
    checked_rows,
)
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.pipeline.probes.summary import ProbeSummary
from lm_dynamics.pipeline.probes.tagger_tasks import MORE_TEXT, TaggerStore
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.pipeline.user_code import load_target
from lm_dynamics.text.corpus import Corpus, HeldOut
from lm_dynamics.text.settings import DataSettings

log = logging.getLogger(__name__)


class Measurement(NamedTuple):
    rows: list[Row]
    tables: dict[Table, pd.DataFrame]

    @property
    def words(self) -> pd.DataFrame:
        """A row for each word type. Empty if no probe gives them."""
        return self.tables.get(WORDS, pd.DataFrame())


def probed_tables(analyses: Sequence[Analysis]) -> list[Table]:
    """Those that probes add to, beside metrics.csv."""
    tables = (table for each in analyses if each.probe for table in each.probe.tables)
    return list(dict.fromkeys([WORDS, *tables]))


class ProbeSuite:
    """It depends on the held-out text, the settings and the model's shape, never on its weights."""

    def __init__(
        self,
        analyses: Sequence[Analysis],
        held_out: HeldOut,
        model: LanguageModel,
        settings: SuiteSettings,
        folder: Path | None,
        extra: Sequence[Probe] = (),
        reuse: Path | None = None,
        corpus: Corpus | DataSettings | None = None,
    ) -> None:
        """Taggers are kept in `folder` (a run's probes/). `reuse` is such a folder, only read."""
        # They are loaded before the taggers train, so that a misspelt name is reported at once.
        named = [load_target(entry, "probes.custom", held_out.seed) for entry in settings.custom]
        custom = [CustomProbe(probe, held_out.seed) for probe in (*named, *extra)]
        job = Probing(held_out, model, TaggerStore(settings, held_out.seed, folder, reuse), corpus)
        self.built_in: list[tuple[LiveProbe, Probe]] = []
        lanes: dict[str, list[int]] = {}  # of probes that must run in turn
        for live in sorted((a.probe for a in analyses if a.probe), key=lambda live: live.place):
            with job.unless_skipped(live.name):
                if probe := imported(live.prepare)(job):
                    lanes.setdefault(live.follows or live.name, []).append(len(self.built_in))
                    self.built_in.append((live, probe))
        self._lanes = sorted(lanes.values(), key=len, reverse=True)  # the longest starts first
        self.probe_set, self._codec = job.probe_set, model.codec
        for each in () if self.probe_set.words else custom:
            job.skip(each.name, f"the held-out text is too short for a probe set. {MORE_TEXT}")
        self._custom = [(each.name, each) for each in custom if self.probe_set.words]
        self.tagger_seconds, self.records = job.tagger_seconds, job.records
        self.summary = job.summary.model_dump(exclude_unset=True) | job.records
        """What summary.json holds under `probes`."""

    def check_continues(self, earlier: dict[str, Any]) -> None:
        """Refuse to add to curves that were measured on a file with another `digest`."""
        if earlier.get("fingerprint") not in (None, self.summary.get("fingerprint")):
            warn(
                "The run began with another probe set, so its curves may jump here. To measure "
                "every snapshot alike, analyse the run with data.path= (its corpus)."
            )
        for name, record in self.records.items():
            if name in earlier and earlier[name].get("digest") != record.get("digest"):
                raise SettingError(
                    f"probes.{name} does not hold what it did when this run began.\n"
                    "Restore it, or start afresh in another out=."
                )

    def measure(self, model: LanguageModel, recorded: Measurement | None = None) -> Measurement:
        """Run every probe. This changes nothing in the model, nor in the global generators.

        `recorded` is what the built-in probes gave for this model, if that is already known.
        """
        if model.codec != self._codec:
            raise CheckpointError(
                f"{model.origin.path or 'this model'} has another vocabulary or tokeniser than "
                "the model that the probes were prepared for.\nProbe one run at a time."
            )
        rows, tables = recorded or Measurement([], {})
        for name, items in self._given(model, () if recorded else self._lanes):
            rows = rows + [row for row in items if isinstance(row, Row)]
            _refuse_repeats(rows, name)
            for table, content in (each for each in items if not isinstance(each, Row)):
                if len(tables.get(table, ())):
                    raise SettingError(
                        f"the probe {name} gives {table.file}, and another probe already has."
                        "\nGive its values as rows instead, with the word as their group."
                    )
                tables = tables | {table: content}
        return Measurement(rows, tables)

    def _given(
        self, model: LanguageModel, lanes: Sequence[list[int]]
    ) -> Iterator[tuple[str, list[Row | TableRows]]]:
        """Each probe's name and rows, in order. The built-in ones run side by side."""

        def given(name: str, probe: Probe) -> tuple[str, list[Row | TableRows]]:
            return name, checked_rows(probe(model, self.probe_set), name)

        def in_turn(lane: list[int]) -> list[tuple[int, Any]]:
            return [(n, given(self.built_in[n][0].name, self.built_in[n][1])) for n in lane]

        numbered = chain(*model.network.side_by_side(in_turn, lanes))
        yield from (each for _, each in sorted(numbered, key=itemgetter(0)))
        yield from starmap(given, self._custom)


def _refuse_repeats(rows: Sequence[Row], probe: str) -> None:
    """Figures would average two values that share a name, or drop one of them."""
    names = Counter((row.metric, row.layer, row.group, row.control) for row in rows)
    for (metric, layer, group, control), count in names.items():
        if count > 1 or metric in TRAINING_METRICS:
            raise SettingError(
                f"the probe {probe} gives {metric} for {layer=}, {group=}, {control=}, which is "
                "already recorded.\nGive each row a metric, layer, group or control of its own."
            )


def choose_probes(
    analyses: Sequence[Analysis],
    chosen: SuiteSettings,
    custom: Sequence[Probe],
    training: Training,
    by_default: bool,
) -> "Probes | None":
    """With the run's own settings, and those that the user has `chosen` on top of them."""
    asked = chosen.model_dump(exclude_unset=True)
    wanted = bool(asked or custom or training.data.path)
    if not chosen.enabled or not (by_default or wanted):
        return None
    if training.held_out is None:
        # Unit features read a treebank or a label file on its own.
        if custom or set(asked) - {"treebank", "labels", "encoding"}:
            raise SettingError(
                "probes need the model's corpus, for word frequencies and topics.\n"
                "Add data.path=FILE_OR_FOLDER."
            )
        log.info("Add data.path= (their corpus) to probe the snapshots as well.")
        return None
    trained = (training.read(CONFIG) or {}).get("probes", {})
    # A run folder may come from anyone, so it never chooses code to run.
    if trained.pop("custom", None) and "custom" not in asked:
        log.info("This run had probes of its own. To repeat them, name them: probes.custom=")
    treebank = None if "treebank" in asked else trained.get("treebank")
    kept = training.folder and (training.folder / "probes" / "taggers" / "pos.pt").exists()
    if treebank and not kept and not resolve(treebank, "treebank").exists():
        raise SettingError(
            f"the run names the treebank {treebank}, which is not found from here.\n"
            "Say where it is with probes.treebank=FILE, or add probes=none."
        )
    reuse = set(asked) <= {"custom"} and not training.data.path
    return Probes(analyses, type(chosen)(**trained | asked | {"enabled": True}), custom, reuse)


def lacks_corpus(job: Job) -> bool:
    """Whether the snapshots would be probed, if the model's corpus were named."""
    is_wanted = bool(job.steps or job.plan.settings.probe)
    is_enabled = job.plan.settings_of(SuiteSettings).enabled
    return is_wanted and is_enabled and job.material.training.held_out is None


class Probes(Stage):
    """What training would have recorded. With `reuse`, what it did record is not measured again."""

    every_snapshot = True

    def __init__(
        self,
        analyses: Sequence[Analysis],
        settings: SuiteSettings,
        custom: Sequence[Probe],
        reuse: bool,
    ) -> None:
        self.settings, self._custom, self._reuse = settings, custom, reuse
        self._analyses = [each for each in analyses if each.probe and not each.probe.has_stage]
        self.gives = (METRICS, *probed_tables(self._analyses))
        self.remembers = bool(custom or settings.custom)  # a user's probe may

    def prepare(self, job: Job) -> None:
        training = job.material.training
        held_out, taggers = training.held_out, training.folder and training.folder / "probes"
        assert held_out is not None
        with job.plan.watch("probes"):
            arguments = self.settings, None, self._custom, taggers, training.data
            self._suite = ProbeSuite(self._analyses, held_out, job.model, *arguments)
            self._recorded = _recorded(training, self._suite) if self._reuse else {}
        job.plan.expect("text of the probes", self._suite.summary.get("fingerprint"))
        reused = [step for step in job.steps or [job.step] if step in self._recorded]
        copied = ProbeSummary(recorded_steps=reused).model_dump(exclude_unset=True)
        job.summary[ProbeSummary.key] = self._suite.summary | copied

    def run(self, job: Job) -> StageTables:
        with job.plan.watch("probes"):
            rows, tables = self._suite.measure(job.model, self._recorded.get(job.step))
        metrics = rows_table(rows, job.step, job.model.origin.tokens)
        return {METRICS: metrics, WORDS: pd.DataFrame()} | tables


def _recorded(training: Training, suite: ProbeSuite) -> dict[int, Measurement]:
    """By step, what the run's built-in probes gave, if that is all that `suite`'s would give."""
    summary = (training.read(SUMMARY) or {}).get("probes", {})
    metrics = training.read(METRICS)
    keys = ("fingerprint", "start", *suite.records)
    if metrics is None or any(summary.get(key) != plain(suite.summary[key]) for key in keys):
        return {}
    probes = [live for live, _ in suite.built_in]
    metrics = metrics[metrics["metric"].isin([name for live in probes for name in live.metrics])]
    # A user's probe may have used the name of a metric of layers, without a layer.
    has_layer = metrics["layer"].notna()
    metrics = metrics[has_layer == has_layer.groupby(metrics["metric"]).transform("any")]
    stored = {table: training.read(table) for live in probes for table in live.tables}
    by_step = {t: dict(iter(x.groupby("step"))) for t, x in stored.items() if x is not None}
    recorded = {}
    for step, table in metrics.groupby("step"):
        rows = [
            Row(r.metric, r.value, None if pd.isna(r.layer) else int(r.layer), r.group, r.control)
            for r in table.itertuples()
        ]
        tables = {each: parts[step] for each, parts in by_step.items() if step in parts}
        if all(
            {"", *live.controls} <= {row.control for row in rows if row.metric in live.metrics}
            and all(each in tables for each in live.tables if live.has_tables)
            for live in probes
        ):
            recorded[step] = Measurement(rows, tables)
    return recorded


class Marks(Stage):
    """Copies the run's cuts of the learning rate and its extensions, which figures mark."""

    gives = (METRICS,)
    every_snapshot = True

    def prepare(self, job: Job) -> None:
        recorded = job.material.training.read(METRICS)
        rows = rows_table([], 0, None) if recorded is None else recorded
        marks = rows[rows["metric"].isin(MARKS)]
        self._left = marks.astype({"tokens": "Int64", "layer": "Int64"})

    def run(self, job: Job) -> StageTables:
        due = self._left["step"] <= job.step
        marks, self._left = self._left[due], self._left[~due]
        return {METRICS: marks} if len(marks) else {}
