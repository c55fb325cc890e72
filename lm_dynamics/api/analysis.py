"""An analysis from start to end. `analyze` and analyze.py both come here."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from signal import SIGINT
from typing import Any

from torch import nn

from lm_dynamics.api.analysis_folder import AnalysisFolder, checksum_of_model, checksum_of_text
from lm_dynamics.api.reports import judged
from lm_dynamics.api.results import REPORTED, Results
from lm_dynamics.api.settings import AnalyzeSettings, analysis_preset
from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.check import check_loaded, sample_loss
from lm_dynamics.checkpoints.lineage import Lineage, run_folder_of
from lm_dynamics.checkpoints.loading import load, shared_by_two
from lm_dynamics.checkpoints.series import Snapshot, find_series
from lm_dynamics.core.errors import CheckpointError, SettingError, collected_warnings
from lm_dynamics.core.outputs import CONFIG, SUMMARY
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.core.summary import About, Stopwatch, TrainedTo, provenance
from lm_dynamics.core.tables import Files
from lm_dynamics.models.arithmetic import choose_device, describe_device
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.analysis import Analysis
from lm_dynamics.pipeline.choosing import CustomStage, choose_stages, users_analyses
from lm_dynamics.pipeline.material import Material, Training
from lm_dynamics.pipeline.plan import make_plan
from lm_dynamics.pipeline.probes.interface import Probe
from lm_dynamics.pipeline.stages import Job, Stage, prepare_stages, run_stages
from lm_dynamics.pipeline.suite import Marks, choose_probes
from lm_dynamics.text.documents import Document
from lm_dynamics.text.reading import parse_text, read_text
from lm_dynamics.training.signals import Stopped

log = logging.getLogger(__name__)

Source = str | Path | nn.Module | LanguageModel
_BATCH_TOKENS = 1000  # about as many as the stages read at once
_INTERRUPTED = (
    "This analysis was interrupted, and holds only the stages that had finished. "
    "resume=true does the rest."
)


@random_streams_kept()
def analyze(
    model: Source,
    text: str | Path | None = None,
    out: str | Path | None = None,
    *,
    preset: str = "default",
    compare: Source | None = None,
    custom_probes: Sequence[Probe] = (),
    custom_stages: Sequence[Stage | Analysis] = (),
    **settings: Any,
) -> Results:
    """What analyze.py does. With no `out`, nothing is written.

    `model` is what `load` takes or returns, or a run folder or other series. `text` is a path, or
    the text itself. `preset` is a name that `analysis=` takes. `settings` are the command's: those
    under `analysis.` by their own names, and the other groups as dicts.

    >>> best = "runs/demo/checkpoints/best.ckpt"
    >>> results = lm_dynamics.analyze(best, "novel.txt", preset="timescales", trials=20)
    >>> results.units.groupby("layer").timescale.median()
    layer
    0 ...
    1 ...
    """
    if not isinstance(text, str | Path | None):
        raise SettingError(
            f"text is a {type(text).__name__}.\nPass a path, or the text as one string."
        )
    if "analysis" in settings:
        raise SettingError(
            "analysis= is not an argument.\n"
            "Name a preset with preset=, and give its settings by their own names."
        )
    vocab = settings.pop("vocab", None)
    literal = text if isinstance(text, str) and _is_the_text_itself(text) else None
    whole = {key: settings.pop(key) for key in AnalyzeSettings.model_fields if key in settings}
    whole["analysis"] = analysis_preset(preset) | settings
    paths = {"checkpoint": model, "vocab": vocab, "compare": compare, "out": out}
    paths["text"] = None if literal else text
    whole |= {key: value for key, value in paths.items() if isinstance(value, str | Path)}
    objects = model, vocab, literal, compare, custom_probes, custom_stages
    return run_analysis(AnalyzeSettings(**whole), None, *objects)


def run_analysis(
    settings: AnalyzeSettings,
    command: str | None = None,
    source: Source | None = None,
    vocab: Any = None,
    text: str | None = None,
    compare: Source | None = None,
    custom_probes: Sequence[Probe] = (),
    custom_stages: Sequence[Stage | Analysis] = (),
) -> Results:
    """A `command` always writes a folder. The later arguments are objects in place of paths."""
    names_model = source is not None or settings.checkpoint is not None
    with (
        AnalysisFolder(settings, command, names_model) as folder,
        collected_warnings(folder.journal.warnings),
        ExitStack() as stack,
    ):
        if folder.is_finished and not folder.journal.inputs:
            return folder.stored()
        settings, watch = folder.settings, Stopwatch(folder.journal.seconds)
        source = settings.checkpoint if source is None else source
        compare = settings.compare if compare is None else compare
        if source is None:
            raise SettingError("there is nothing to analyse.\nAdd checkpoint=FILE_OR_RUN_FOLDER.")
        about = provenance("analysis", folder.journal.asked["command"])
        with watch("load"), shared_by_two(settings.load, compare is not None):
            series = _Series(source, settings.vocab or vocab, settings)
            other = None if compare is None else series.open(compare, settings.compare_vocab)
            training = Training(series.last, settings.data, run_folder_of(series.last))
            config, run = training.read(CONFIG) or {}, About.of(training.read(SUMMARY) or {})
            origin = replace(series.last.origin, seed=config.get("seed"))
            model = replace(series.last, origin=origin)
            documents = _read(text, settings, training)
            documents = documents and model.codec.readable(documents, "the text")
            is_probed = bool(series.steps) or settings.analysis.probe
            probes = choose_probes(REPORTED, settings.probes, custom_probes, training, is_probed)
        stack.enter_context(model.network.threads_for(_BATCH_TOKENS))
        folder.expect("model", [checksum_of_model(model), *series.steps])
        folder.expect("second model", other and checksum_of_model(other))
        folder.expect("text", checksum_of_text(documents or ()))
        if not folder.is_finished:
            folder.expect("version of lm-dynamics", about.versions.get("lm-dynamics"))
        plan = make_plan(model, settings.analysis, _seed(settings, config))
        resolved = {"seed": plan.seed, "probes": probes.settings if probes else settings.probes}
        settings = settings.model_copy(update=resolved)
        plan = replace(plan, watch=watch, expect=folder.expect, groups=[settings, settings.probes])
        job = Job(model, Material(documents, training, plan, other), plan, series.steps)
        first = [*[Marks()] * bool(series.steps), *filter(None, [probes])]
        stages = choose_stages(job, REPORTED, first, custom_stages)
        folder.expect("list of stages and probes", [[s.name for s in stages], len(custom_probes)])
        if folder.is_finished:
            prepare_stages(stages, job)  # so that the files that they read are checked too
            return folder.stored()
        with watch("check"):
            # Only a text shows whether someone else's recurrent model was read rightly.
            is_foreign = model.network.is_recurrent and model.origin.format != native.FORMAT
            if documents is not None or is_foreign or other or not job.stages[len(first) :]:
                about.model = check_loaded(model, job.material.text.encoded)
            if other:
                readable = other.codec.readable(job.documents, "the text")
                about.compare_model = check_loaded(other, other.codec.encode(readable))
        about.compare, about.device = settings.compare, describe_device(model.network.device)
        about.trained_with, about.trained_to = config or None, _test_scores(run, model.origin.step)
        about.training_status, about.training_run_id = run.status, run.run_id
        folder.users_stages = [stage.name for stage in stages if isinstance(stage, CustomStage)]
        if probes and (custom_probes or probes.settings.custom):
            folder.users_stages.append(probes.name)
        return _measured(stages, job, series, folder, about, settings)


def _measured(
    stages: Sequence[Stage],
    job: Job,
    series: "_Series",
    folder: AnalysisFolder,
    about: About,
    settings: AnalyzeSettings,
) -> Results:
    """Run the stages and write their tables, or on a signal those that have finished."""
    journal, about.warnings = folder.journal, folder.journal.warnings

    def completed(tables: Files, finished: Sequence[Stage]) -> Files:
        summary = about.entries() | tables[SUMMARY.file]
        tables = tables | {SUMMARY.file: summary, CONFIG.file: settings.model_dump(mode="json")}
        return tables | judged(tables, users_analyses(finished, About.of(summary).left_out))

    try:
        tables = completed(run_stages(stages, job, series.earlier(job.material), journal), stages)
        return Results(tables, folder.write(tables) if folder.is_written else None)
    except KeyboardInterrupt as stop:
        if not (folder.is_written and journal.entries):
            raise
        if folder.is_behind:
            log.info("Keeping the finished stages")
            about.status, about.warnings = "interrupted", [_INTERRUPTED, *about.warnings]
            kept = completed(journal.so_far, ())
            with suppress(KeyboardInterrupt):  # a second one only cuts the report short
                folder.write(kept, is_finished=False)
        raise Stopped(getattr(stop, "number", SIGINT), folder.how_to_resume()) from None


def _test_scores(run: About, step: int | None) -> TrainedTo | None:
    """Only a finished run's last and best weights were scored on the test split."""
    scores = {run.best and run.best.step: run.best, run.steps: run}.get(step)
    if run.status != "finished" or scores is None or scores.test_perplexity is None:
        return None
    return TrainedTo(test_perplexity=scores.test_perplexity, ngram=run.ngram)


class _Series:
    """The snapshots that `source` names, or its one model. Each is loaded once."""

    def __init__(self, source: Source, vocab: Any, settings: AnalyzeSettings) -> None:
        self._vocab, self._overrides = vocab, settings.load.model_dump(exclude_unset=True)
        self._device = choose_device(settings.accelerator)
        snapshots = find_series(source) if isinstance(source, str | Path) else []
        self._snapshots = snapshots if len(snapshots) > 1 else []
        self._lineage = Lineage()
        self.steps = [snapshot.step for snapshot in self._snapshots]
        self.last = self._snapshot(snapshots[-1]) if self.steps else self.open(source, vocab)

    def open(self, source: Source, vocab: Any) -> LanguageModel:
        model = load(source, vocab, **self._overrides)
        model.network.to(self._device)
        return model

    def earlier(self, material: Material) -> Iterator[LanguageModel]:
        """The caller must drop each before it asks for the next, so that only one is in memory."""

        def record_loss(snapshot: Snapshot, model: LanguageModel) -> None:
            # Our own runs record their loss, and their files say which run they belong to.
            if model.origin.format != native.FORMAT and model.network.readout and material.has_text:
                self._lineage.losses[snapshot] = sample_loss(model, material.text.encoded.ids)

        for snapshot in self._snapshots[:-1]:
            model, last = self._snapshot(snapshot), self.last
            differences = {
                "architecture": model.network.describe() != last.network.describe(),
                "vocabulary": model.vocabulary != last.vocabulary,
                "tokeniser": model.tokenizer != last.tokenizer,
            }
            if different := [name for name, differs in differences.items() if differs]:
                raise CheckpointError(
                    f"{snapshot.path} and {last.origin.path} differ in {' and '.join(different)}, "
                    "so they are not one model at two steps.\n"
                    "Name a folder or a glob that holds the snapshots of one run."
                )
            material.plan.expect(f"snapshot of step {snapshot.step}", checksum_of_model(model))
            record_loss(snapshot, model)
            yield model
            del model
        if self._snapshots:
            record_loss(self._snapshots[-1], self.last)
        self._lineage.warn()

    def _snapshot(self, snapshot: Snapshot) -> LanguageModel:
        model = self.open(snapshot.path, self._vocab)
        self._lineage.add(snapshot, model.network.state_dict(), model.origin)
        return replace(model, origin=replace(model.origin, step=snapshot.step))


def _read(
    text: str | None, settings: AnalyzeSettings, training: Training
) -> Sequence[Document] | None:
    if text is not None:
        return parse_text(text, training.model.tokenizer)
    if settings.text:
        return read_text(settings.text, training.model.tokenizer, settings.data)
    return training.held_out.documents if training.held_out else None


def _seed(settings: AnalyzeSettings, config: dict[str, Any]) -> int:
    """By default `data.seed`, so that runs with different training seeds get the same trials."""
    if settings.seed is not None:
        return settings.seed
    data = config.get("data", {}) | settings.data.model_dump(exclude_unset=True)
    return int(data.get("seed", 0))


def _is_the_text_itself(text: str) -> bool:
    """A mistyped path must be reported as missing, not mapped as a very short text."""
    return len(text) > 1000 or (len(text.split()) > 8 and not os.path.exists(text))  # noqa: PTH110
