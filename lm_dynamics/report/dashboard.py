"""The keys that metrics have in W&B, and the workspace whose panels find them by key."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pandas as pd

from lm_dynamics.core.errors import SettingError, StorageError
from lm_dynamics.pipeline.analysis import Analysis, Logged, imported, metric_families
from lm_dynamics.report.wording import layer_name

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

STEP = "step"
ANY_LAYER = r"/layer_\d+(/control_\w+)?"


def metric_key(
    family: str, metric: str, layer: float | None = None, group: str = "", control: str = ""
) -> str:
    """For example `similarity/svcca/pos/layer_1`, or `.../layer_1/control_untrained`."""
    parts = [family, metric, group]
    if layer is not None and not pd.isna(layer):
        parts.append(layer_name(int(layer)).replace(" ", "_"))
    return "/".join(filter(None, [*parts, control and f"control_{control}"]))


def history_rows(metrics: pd.DataFrame, analyses: Iterable[Analysis]) -> list[dict[str, Any]]:
    """Rows shaped as metrics.csv, as one entry of W&B's history for each step."""
    families = metric_families(analyses)
    entries: dict[int, dict[str, Any]] = {}
    for row in metrics.to_dict("records"):
        entry = entries.setdefault(row[STEP], {STEP: row[STEP]})
        if pd.notna(row["tokens"]):
            entry["tokens"] = int(row["tokens"])
        if pd.notna(row["value"]):
            family = families.get(row["metric"], "custom")
            key = metric_key(family, row["metric"], row["layer"], row["group"], row["control"])
            entry[key] = row["value"]
    return [entries[step] for step in sorted(entries)]


_TRAINING = {
    "Training loss": "training/train_loss",
    "Validation": "validation/.*",
    "Learning rate": "training/learning_rate",
}


def build_dashboard(entity: str, project: str, analyses: Iterable[Analysis]) -> "Workspace":
    """The workspace, not yet saved. This needs no login and no network."""
    try:
        import wandb_workspaces.reports.v2.interface as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise SettingError(
            "the dashboard needs wandb-workspaces.\nInstall it: pip install wandb-workspaces"
        ) from error
    declared: list[Logged] = [imported(analysis.logged) for analysis in analyses]
    curves = {name: patterns for each in declared for name, patterns in each.curves.items()}
    curves = {"Training": _TRAINING, **curves, "Your probes": {"Your metrics": "custom/.*"}}
    contents: dict[str, list[Any]] = {
        name: [panels.LinePlot(title=t, x=STEP, metric_regex=f"^{p}$") for t, p in patterns.items()]
        for name, patterns in curves.items()
    }
    keys = [*(key for each in declared for key in each.panels), "report/page"]
    tables = [key for key in keys if key.startswith("tables/")]
    media = [panels.MediaBrowser(media_keys=[key]) for key in keys if key not in tables]
    contents["Figures and report"] = media
    contents["Tables"] = [panels.WeavePanelSummaryTable(table_name=key) for key in tables]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="lm-dynamics",
        sections=[workspaces.Section(name, contents[name], is_open=True) for name in contents],
        settings=workspaces.WorkspaceSettings(x_axis=STEP, group_by_prefix="first"),
    )


def create_dashboard(entity: str, project: str, analyses: Iterable[Analysis]) -> str:
    """Save the workspace as a new view of a W&B project, and return its address."""
    workspace = build_dashboard(entity, project, analyses)
    try:
        return workspace.save().url
    except Exception as error:  # the client raises many unrelated kinds
        raise StorageError(
            f"W&B did not save the dashboard in {entity}/{project}: {error}\n"
            "Log in (wandb login), and check that the project exists."
        ) from error
