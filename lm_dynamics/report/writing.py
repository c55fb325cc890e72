"""Writing report.html and figures/ for one folder, or for a comparison of several."""

from collections.abc import Sequence
from pathlib import Path

from lm_dynamics.report.contents import sections_of
from lm_dynamics.report.look import rendered
from lm_dynamics.report.page import Frame, flattened, render_page
from lm_dynamics.report.results import Results
from lm_dynamics.report.sections import Section, Subject, draw_sections
from lm_dynamics.report.wording import figures
from lm_dynamics.store.files import atomic_write
from lm_dynamics.store.tables import read_tables

REPORT = "report.html"
FIGURES = "figures"


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Draw the report of a training or analysis folder, in that folder or in `out`."""
    results = Results(read_tables(folder))
    return _write(out or folder, _frame(results, folder), sections_of(results), results)


def _write(out: Path, frame: Frame, sections: Sequence[Section[Subject]], subject: Subject) -> Path:
    pngs = {}
    for name, figure in draw_sections(sections, subject).items():
        pngs[name] = rendered(figure, "png")
        _save(out / FIGURES / f"{name}.png", pngs[name])
        _save(out / FIGURES / f"{name}.pdf", rendered(figure, "pdf"))
    # A figure from an earlier drawing would show numbers that the tables no longer hold.
    for name in {plot.name for section in sections for plot in section.plots}.difference(pngs):
        for suffix in ("png", "pdf"):
            (out / FIGURES / f"{name}.{suffix}").unlink(missing_ok=True)
    page = render_page(frame, sections, subject, pngs)
    _save(out / REPORT, page.encode("utf-8", "backslashreplace"))  # a path may not be Unicode
    return out / REPORT


def _save(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def _frame(results: Results, folder: Path) -> Frame:
    warnings = results.fact("warnings") or []
    skipped = (results.fact("probes", "skipped") or {}).values()
    notes = [*(results.fact("notes") or []), *skipped]
    machine = {name: results.fact(name) for name in ("device", "precision", "data_hash")}
    seconds = flattened(results.fact("seconds") or {})
    return Frame(
        title=f"{results.kind.capitalize()}: {folder.resolve().name}",
        subtitle=results.fact("architecture") or results.fact("model", "architecture") or "",
        warnings=warnings,
        commands=[command] if (command := results.fact("command")) else [],
        notes=[note for note in notes if not any(note in warning for warning in warnings)],
        records={
            "Settings": flattened(results.config),
            "Versions and hardware": {
                **(results.fact("versions") or {}),
                **{name: value for name, value in machine.items() if value is not None},
            },
            "Seconds by phase": {phase: figures(value) for phase, value in seconds.items()},
        },
    )
