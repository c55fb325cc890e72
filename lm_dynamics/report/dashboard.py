"""The names that metrics have in W&B, and the workspace whose panels find them by name."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from lm_dynamics.core.errors import SettingError, StorageError
from lm_dynamics.core.metrics import EMBEDDING, family_of
from lm_dynamics.report.wording import SIMILARITIES, capitalised, tagger_name

STEP = "step"


def metric_key(metric: str, layer: float | None = None, group: str = "", control: str = "") -> str:
    """For example `similarity/svcca/pos/layer_1`, or `.../layer_1/control_untrained`."""
    parts = [family_of(metric), metric, group]
    if layer is not None and not pd.isna(layer):
        parts.append("embedding" if layer == EMBEDDING else f"layer_{int(layer)}")
    if control:
        parts.append(f"control_{control}")
    return "/".join(part for part in parts if part)


def history_rows(metrics: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows shaped as metrics.csv, as one entry of W&B's history for each step."""
    entries: dict[int, dict[str, Any]] = {}
    for row in metrics.to_dict("records"):
        entry = entries.setdefault(row[STEP], {STEP: row[STEP]})
        if pd.notna(row["tokens"]):
            entry["tokens"] = int(row["tokens"])
        if pd.notna(row["value"]):
            key = metric_key(row["metric"], row["layer"], row["group"], row["control"])
            entry[key] = row["value"]
    return [entries[step] for step in sorted(entries)]


if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

_LAYERS = r"/layer_\d+(/control_\w+)?"
_CLASSES = "/(all|open|closed)"

# By section, each panel's title and the pattern of the keys that it draws.
CURVES = {
    "Training": {
        "Training loss": metric_key("train_loss"),
        "Validation": "validation/.*",
        "Learning rate": metric_key("learning_rate"),
    },
    "Concentration": {
        title: metric_key(metric) + _CLASSES + _LAYERS
        for metric, title in {
            "gradient_frequency_correlation": "Gradient against frequency, word predicted",
            "input_gradient_frequency_correlation": "Gradient against frequency, word read",
            "activation_frequency_correlation": "Activations against frequency",
            "gradient_concentration": "Gradient concentration",
            "activation_concentration": "Activation concentration",
        }.items()
    },
    "Similarity to the taggers": {
        capitalised(f"{name}, {tagger_name(tagger)}"): metric_key(metric, group=tagger) + _LAYERS
        for metric, name in SIMILARITIES.items()
        for tagger in ("pos", "next_pos", "topic")
    },
    "Minimal pairs": {
        "Accuracy by task": metric_key("pair_accuracy") + "/[^/]+(/control_context_free)?",
        "Accuracy by condition": metric_key("pair_accuracy") + "/[^/]+/(?!control_)[^/]+",
    },
    "Timescales over training": {
        "Share of long units": f"timescales/share_long{_LAYERS}",
        "Mean area": f"timescales/mean_area{_LAYERS}",
        "Against the final map": f"timescales/final_r_area{_LAYERS}",
        "Controllers": f"timescales/controllers{_LAYERS}",
    },
    "Your probes": {"Your metrics": "custom/.*"},
}
MEDIA = (
    "figures/frequency_correlation",
    "figures/fixed_rank_cca",
    "figures/timescale_distribution",
    "figures/mds_map",
    "figures/ablation_matched",
    "report/page",
)
TABLES = ("tables/units", "tables/ablation", "tables/words")


def build_dashboard(entity: str, project: str) -> "Workspace":
    """The workspace, not yet saved. This needs no login and no network."""
    try:
        import wandb_workspaces.reports.v2.interface as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise SettingError(
            "the dashboard needs wandb-workspaces.\nInstall it: pip install wandb-workspaces"
        ) from error
    contents: dict[str, list[Any]] = {
        name: [panels.LinePlot(title=t, x=STEP, metric_regex=f"^{p}$") for t, p in curves.items()]
        for name, curves in CURVES.items()
    }
    contents["Figures and report"] = [panels.MediaBrowser(media_keys=[key]) for key in MEDIA]
    contents["Tables"] = [panels.WeavePanelSummaryTable(table_name=key) for key in TABLES]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="lm-dynamics",
        sections=[workspaces.Section(name, own, is_open=True) for name, own in contents.items()],
        settings=workspaces.WorkspaceSettings(x_axis=STEP, group_by_prefix="first"),
    )


def create_dashboard(entity: str, project: str) -> str:
    """Save the workspace as a new view of a W&B project, and return its address."""
    workspace = build_dashboard(entity, project)
    try:
        return workspace.save().url
    except Exception as error:  # the client raises many unrelated kinds
        raise StorageError(
            f"W&B did not save the dashboard in {entity}/{project}: {error}\n"
            "Log in (wandb login), and check that the project exists."
        ) from error
