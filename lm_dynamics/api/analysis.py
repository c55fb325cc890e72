"""An analysis from start to end. `analyze` and analyze.py both come here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_dynamics.analysis.over_training import run_series
from lm_dynamics.analysis.settings import HELD_OUT
from lm_dynamics.analysis.study import run_study
from lm_dynamics.api.presets import analysis_preset
from lm_dynamics.api.results import Results
from lm_dynamics.api.series_tables import probe_tables, similarity_tables, with_marks
from lm_dynamics.api.settings import AnalyzeSettings
from lm_dynamics.api.subject import Source, Subject
from lm_dynamics.checkpoints.check import check_loaded
from lm_dynamics.claims.verdicts import judge_alone
from lm_dynamics.errors import SettingError, collected_warnings
from lm_dynamics.models.hardware import describe_device
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.probes.interface import Probe
from lm_dynamics.store.folders import Claim, new_folder, refuse_if_used
from lm_dynamics.store.provenance import provenance
from lm_dynamics.store.stopwatch import Stopwatch
from lm_dynamics.store.tables import Tables, plain, write_tables


def analyze(
    model: Source,
    text: str | Path | None = None,
    out: str | Path | None = None,
    *,
    preset: str = "default",
    compare: Source | None = None,
    custom_probes: Sequence[Probe] = (),
    **settings: Any,
) -> Results:
    """What analyze.py does. With no `out`, nothing is written.

    `model` is what `load` takes or returns, or a run folder or other series. `text` is a path, or
    the text itself. `preset` is a name that `analysis=` takes. `settings` are the command's: those
    under `analysis.` by their own names, and the other groups as dicts.

    Example:
        results = lm_dynamics.analyze(model, "novel.txt", trials=50, ablate=[3, 17])
        results.units.groupby("layer").timescale.median()
        lm_dynamics.analyze("runs/first", probes={"treebank": "ewt"}, seed=1, out="runs/again")
    """
    if not isinstance(text, str | Path | None):
        raise SettingError(
            f"text is a {type(text).__name__}.\nPass a path, or the text as one string."
        )
    if isinstance(settings.get("analysis"), str):  # as the command spells it
        preset = settings.pop("analysis")
    vocab = settings.pop("vocab", None)
    literal = text if isinstance(text, str) and _is_the_text_itself(text) else None
    whole = {key: settings.pop(key) for key in AnalyzeSettings.model_fields if key in settings}
    whole["analysis"] = analysis_preset(preset) | whole.get("analysis", {}) | settings
    paths = {"checkpoint": model, "vocab": vocab, "compare": compare, "out": out}
    paths["text"] = None if literal else text
    whole |= {key: value for key, value in paths.items() if isinstance(value, str | Path)}
    given = Given(model, vocab, literal, compare, custom_probes)
    tables = run_analysis(AnalyzeSettings(**plain(whole)), given)
    return Results(tables, None if out is None else save(tables, Path(out).expanduser()))


@dataclass(frozen=True)
class Given:
    """Objects that a caller passes where the command has only paths."""

    model: Source | None = None
    vocab: Any = None
    text: str | None = None
    compare: Source | None = None
    probes: Sequence[Probe] = ()


def run_analysis(settings: AnalyzeSettings, given: Given, command: str | None = None) -> Tables:
    source = settings.checkpoint if given.model is None else given.model
    if source is None:
        raise SettingError("there is nothing to analyse.\nAdd checkpoint=FILE_OR_RUN_FOLDER.")
    if settings.out:
        refuse_if_used(Path(settings.out).expanduser())
    summary, watch = provenance("analysis", command), Stopwatch()
    with collected_warnings() as warnings:
        with watch("load"):
            subject = Subject(source, settings.vocab or given.vocab, given.text, settings)
            other = _other_model(subject, settings, given)
            probes = subject.probe_settings(bool(given.probes))
        with watch("check"):
            summary["model"] = check_loaded(subject.model, subject.documents)
            if other:
                summary["compare_model"] = check_loaded(
                    other, other.readable(subject.documents, "the text")
                )
        tables: Tables = {}
        if probes:  # first, so that a mistyped treebank or probe costs no study
            with watch("probes"):
                tables, summary["probes"] = probe_tables(subject, probes, given.probes)
        tables = _study(subject, settings) | with_marks(tables, subject)
        if other or subject.snapshots:
            with watch("similarity"):
                tables |= similarity_tables(subject, other, probes or settings.probes)
        subject.lineage.warn()
    summary |= tables.get("summary.json", {})
    summary |= _origin(subject) | {"compare": settings.compare, "warnings": warnings}
    summary["seconds"] = watch.seconds | summary.get("seconds", {})
    resolved = settings.model_copy(
        update={"seed": subject.seed, "probes": probes or settings.probes}
    )
    tables |= {"summary.json": summary, "config.yaml": resolved.model_dump(mode="json")}
    return tables | judge_alone(tables)


def save(tables: Tables, out: Path | None) -> Path:
    """Write the tables and their report into `out`, or into a new folder."""
    from lm_dynamics.report.writing import write_report

    claim = Claim(out or new_folder("analysis"))
    try:
        write_tables(claim.folder, tables)
        write_report(claim.folder)
    finally:
        claim.release()
    return claim.folder


def _is_the_text_itself(text: str) -> bool:
    """A mistyped path must be reported as missing, not mapped as a very short text."""
    return len(text) > 1000 or (len(text.split()) > 8 and not os.path.exists(text))  # noqa: PTH110


def _other_model(subject: Subject, settings: AnalyzeSettings, given: Given) -> LanguageModel | None:
    source = settings.compare if given.compare is None else given.compare
    return None if source is None else subject.load(source, settings.compare_vocab)


def _study(subject: Subject, settings: AnalyzeSettings) -> Tables:
    if not settings.analysis.enabled:
        return {}
    wanted = HELD_OUT in (settings.analysis.compare_text, settings.analysis.ablation_text)
    held_out = subject.held_out.documents if wanted and subject.held_out else None
    how = (subject.documents, settings.analysis, subject.seed, settings.data, held_out)
    if subject.snapshots:
        return run_series(subject.snapshots, subject.open, *how)
    return run_study(subject.model, *how)


def _origin(subject: Subject) -> dict[str, Any]:
    training = subject.run_table("summary.json")
    return {
        "device": describe_device(subject.device),
        "trained_with": subject.run_table("config.yaml") or None,
        "training_status": training.get("status"),
        "training_run_id": training.get("run_id"),
    }
