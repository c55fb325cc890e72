"""The metrics of users' own probes: whatever in metrics.csv no other section knows."""

from matplotlib.figure import Figure

from lm_dynamics.report import look
from lm_dynamics.report.dashboard import CUSTOM, section_of
from lm_dynamics.report.drawing import draw_curve, step_axis
from lm_dynamics.report.page import Section, plot
from lm_dynamics.report.wording import count, figures, layer_name
from lm_dynamics.store.results import CurveKey, Results

_MOST_QUOTED = 6


def own_curves(results: Results) -> dict[str, list[CurveKey]]:
    """The curves of each metric that is not built in."""
    curves: dict[str, list[CurveKey]] = {}
    for key in results.metric_curves:
        if section_of(key[0]) == CUSTOM:
            curves.setdefault(key[0], []).append(key)
    return curves


def curve_name(key: CurveKey) -> str:
    _, layer, group, control = key
    parts = ["" if layer is None else layer_name(layer), group, control and f"control: {control}"]
    return ", ".join(part for part in parts if part)


@plot(
    "Your metrics over training",
    "One panel for each metric. Broken lines are the probe's own controls.",
)
def own_probes(results: Results) -> Figure | None:
    if not (metrics := own_curves(results)):
        return None
    # One legend serves all panels, so a layer and group keep their colour throughout.
    series = list(dict.fromkeys(key[1:3] for keys in metrics.values() for key in keys))
    figure, axes = look.panels(len(metrics), size=(4.6 if len(metrics) == 1 else 2.6, 1.6))
    for ax, (metric, keys) in zip(axes, metrics.items(), strict=True):
        for key in keys:
            shade = look.colour(series.index(key[1:3]))
            draw_curve(ax, results.metric_curves[key], shade, key[3], label=curve_name(key))
        ax.set(title=metric, ylabel="Value")
        ax.yaxis.set_major_formatter(look.short)
        step_axis(ax, results)
    return look.with_legend(figure)


def findings(results: Results) -> list[str]:
    sentences = []
    for metric, keys in own_curves(results).items():
        step = max(results.metric_curves[key].index[-1] for key in keys)
        values = [
            figures(results.metric_curves[key][step])
            + (f" ({name})" if (name := curve_name(key)) else "")
            for key in keys
            if step in results.metric_curves[key]
        ]
        more = f" and {len(values) - _MOST_QUOTED} more" if len(values) > _MOST_QUOTED else ""
        sentences.append(
            f"At step {count(step)}, {metric} is {', '.join(values[:_MOST_QUOTED])}{more}."
        )
    return sentences


SECTION = Section("Your probes", [own_probes], findings)
