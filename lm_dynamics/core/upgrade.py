"""All that is known of the earlier formats of folders. Each stored folder passes through here.

Tables are named by their files, since the declarations are those of today's format.
"""

import re
from math import nan
from typing import Any

import pandas as pd

_UNMEASURED = {
    "ablation.csv": "overlap outgoing_norm scored_tokens fixed_delta_p fixed_rank fixed_p",
    "ablation_draws.csv": "outgoing_norm",
    "layers.csv": "dead counters",
    "over_training_layers.csv": "dead counters",
    "pairs.csv": "control threshold",
    "unit_features.csv": "score_low score_high",
    "features_over_training.csv": "score_low score_high",
}
_SHAPE = re.compile(r"((?P<depth>\d{1,4}) x )?(?P<widths>\d+(-\d+)*) (?P<cell>[^,]+),")
_WEAKER_CONTROLS = (
    "Release 0.1 made this analysis. It did not set dead units and counters apart, or hold "
    "pairs, features and effective context to today's controls. Analyse the model again."
)


def marks_text(version: int) -> bool:
    """Whether a CSV puts an apostrophe before text that a spreadsheet would run."""
    return version > 1


def upgrade(tables: dict[str, Any]) -> dict[str, Any]:
    """The summary and any other tables of a stored folder, in today's format."""
    summary = tables["summary.json"]
    if "format_version" in summary and "recurrent" not in summary:
        summary = tables["summary.json"] = _unstated(summary) | summary
    if summary.get("format_version") != 1:
        return tables
    for file, columns in _UNMEASURED.items():
        if file in tables:
            tables[file] = _with_defaults(tables[file], dict.fromkeys(columns.split(), nan))
    if (ablation := tables.get("ablation.csv")) is not None:
        tables["ablation.csv"] = _with_defaults(
            ablation.rename(columns={"verdict": "matched_verdict", "fixed_verdict": "verdict"}),
            {"verdict": "inconclusive", "fixed_groups": 0}
            | {"is_matched": ablation["matched_groups"] < 99},
        )
    if analysis := tables.get("config.yaml", {}).get("analysis"):
        analysis.update(_site_for_state(analysis), find_counters=False, head_passages=0)
    if ablated := summary.get("ablation"):
        ablated.setdefault("ranking_tokens", ablated["passage_tokens"])
    if summary["kind"] == "analysis":
        summary["warnings"] = [*summary["warnings"], _WEAKER_CONTROLS]
    return tables


def _unstated(summary: dict[str, Any]) -> dict[str, Any]:
    """What an earlier summary says of its model only in words, and of its snapshots elsewhere."""
    architecture = summary.get("architecture") or summary.get("model", {}).get("architecture")
    if not (shape := _SHAPE.match(architecture or "")):
        return {}
    is_recurrent = not architecture.endswith("million parameters")
    cell = shape["cell"].lower().replace("-", "_") if is_recurrent else shape["cell"]
    facts = {
        "architecture": architecture,
        "cell": cell,
        "recurrent": is_recurrent,
        "state": ("cell" if cell == "lstm" else "hidden") if is_recurrent else "block",
        "widths": [*map(int, shape["widths"].split("-"))] * int(shape["depth"] or 1),
    }
    series = summary.get("over_training")
    return facts | ({"snapshots": series["steps"]} if series else {})


def _with_defaults(rows: pd.DataFrame, defaults: dict[str, Any]) -> pd.DataFrame:
    return rows.assign(**{name: value for name, value in defaults.items() if name not in rows})


def _site_for_state(analysis: dict[str, Any]) -> dict[str, Any]:
    state = analysis.pop("state", None)
    return {"site": analysis.get("site") or state} if state else {}


def upgrade_journal(stored: dict[str, Any]) -> dict[str, Any]:
    """What an analysis was asked. The stages that an unfinished one of format 1 kept are redone."""
    if nested := stored.get("about"):
        stored = {name: nested[name] for name in ("settings", "command")}
    analysis = stored["settings"].get("analysis", {})
    analysis.update(_site_for_state(analysis))
    return stored


def upgrade_call(stored: dict[str, Any], planned: dict[str, Any]) -> dict[str, Any]:
    """What study.json holds of a call. The first release scored every token, and had no setting."""
    return {name: 1 for name in ["analysis.scored_share"] if name in planned} | stored
