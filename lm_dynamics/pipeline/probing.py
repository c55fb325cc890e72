"""The stages that give each snapshot, after training, the rows that training would have."""

import logging
from collections.abc import Sequence

import pandas as pd

from lm_dynamics.core.downloads import resolve
from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.metrics import Row, rows_table
from lm_dynamics.core.outputs import CONFIG, METRICS, SUMMARY, WORDS
from lm_dynamics.core.tables import plain
from lm_dynamics.pipeline.analysis import Analysis
from lm_dynamics.pipeline.material import Training
from lm_dynamics.pipeline.probes.interface import Probe
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.pipeline.suite import Measurement, ProbeSuite

log = logging.getLogger(__name__)


def choose_probes(
    analyses: Sequence[Analysis],
    chosen: SuiteSettings,
    custom: Sequence[Probe],
    training: Training,
    is_series: bool,
) -> "Probes | None":
    """With the run's own settings, and those that the user has `chosen` on top of them."""
    asked = chosen.model_dump(exclude_unset=True)
    wanted = bool(asked or custom or training.data.path)
    if not chosen.enabled or not (is_series or wanted):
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


class Probes(Stage):
    """What training would have recorded. With `reuse`, what it did record is not measured again."""

    gives = (METRICS, WORDS)
    every_snapshot = True

    def __init__(
        self,
        analyses: Sequence[Analysis],
        settings: SuiteSettings,
        custom: Sequence[Probe],
        reuse: bool,
    ) -> None:
        self.settings, self._analyses, self._custom, self._reuse = settings, analyses, custom, reuse
        self.remembers = bool(custom or settings.custom)  # a user's probe may

    def prepare(self, job: Job) -> None:
        training = job.material.training
        assert training.held_out is not None
        taggers = training.folder and training.folder / "probes"
        with job.plan.watch("probes"):
            self._suite = ProbeSuite(
                self._analyses,
                training.held_out,
                job.model,
                self.settings,
                None,
                self._custom,
                reuse=taggers,
            )
            self._recorded = _recorded(training, self._suite) if self._reuse else {}
        job.plan.expect("text of the probes", self._suite.summary.get("fingerprint"))
        reused = [step for step in job.steps or [job.step] if step in self._recorded]
        job.summary["probes"] = self._suite.summary | {"recorded_steps": reused}

    def run(self, job: Job) -> StageTables:
        with job.plan.watch("probes"):
            rows, words = self._suite.measure(job.model, self._recorded.get(job.step))
        metrics = rows_table(rows, job.step, job.model.origin.tokens)
        return {METRICS: metrics, WORDS: words}


def _recorded(training: Training, suite: ProbeSuite) -> dict[int, Measurement]:
    """By step, what the run's built-in probes gave, if that is all that `suite`'s would give."""
    summary = (training.read(SUMMARY) or {}).get("probes", {})
    metrics, words = training.read(METRICS), training.read(WORDS)
    keys = ("fingerprint", "start", *suite.records)
    if metrics is None or any(summary.get(key) != plain(suite.summary[key]) for key in keys):
        return {}
    probes = [live for live, _ in suite.built_in]
    metrics = metrics[metrics["metric"].isin([name for live in probes for name in live.metrics])]
    # A user's probe may have used the name of a metric of layers, without a layer.
    has_layer = metrics["layer"].notna()
    metrics = metrics[has_layer == has_layer.groupby(metrics["metric"]).transform("any")]
    tables = {} if words is None else dict(iter(words.groupby("step")))
    recorded = {}
    for step, table in metrics.groupby("step"):
        rows = [
            Row(r.metric, r.value, None if pd.isna(r.layer) else int(r.layer), r.group, r.control)
            for r in table.itertuples()
        ]
        if all(
            {"", *live.controls} <= {row.control for row in rows if row.metric in live.metrics}
            and (step in tables or not live.gives_words)
            for live in probes
        ):
            recorded[step] = Measurement(rows, tables.get(step, pd.DataFrame()))
    return recorded


class Marks(Stage):
    """Copies the run's cuts of the learning rate and its extensions, which figures mark."""

    gives = (METRICS,)
    every_snapshot = True

    def prepare(self, job: Job) -> None:
        recorded = job.material.training.read(METRICS)
        rows = rows_table([], 0, None) if recorded is None else recorded
        marks = rows[rows["metric"].isin(["rate_cut", "phase"])]
        self._left = marks.astype({"tokens": "Int64", "layer": "Int64"})

    def run(self, job: Job) -> StageTables:
        due = self._left["step"] <= job.step
        marks, self._left = self._left[due], self._left[~due]
        return {METRICS: marks} if len(marks) else {}
