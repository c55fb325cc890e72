"""How much each layer resembles the taggers, over training and against the controls."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_dynamics.report import look
from lm_dynamics.report.sections import Section, plot
from lm_dynamics.report.steps import control_keys, draw_curve, step_axis
from lm_dynamics.report.topics.tagger_findings import (
    CONTROLS,
    FIXED_RANK,
    findings,
    tagger_table,
    top_controls,
)
from lm_dynamics.report.wording import (
    SIMILARITIES,
    capitalised,
    layer_name,
    tagger_name,
)
from lm_dynamics.store.metrics import EMBEDDING
from lm_dynamics.store.results import Results


def _draw_layers(ax: Axes, results: Results, metric: str, tagger: str, controls: bool) -> None:
    for layer in results.layers(metric):
        if controls and layer == EMBEDDING:
            continue
        shade = look.layer_colour(layer)
        draw_curve(ax, results.curve(metric, layer, tagger), shade, label=layer_name(layer))
        for control in CONTROLS if controls else ():
            draw_curve(ax, results.curve(metric, layer, tagger, control), shade, control)
    if controls:
        control_keys(ax, list(top_controls(results, metric, tagger)))
    ax.set_title(capitalised(f"{tagger_name(tagger)} tagger"))
    ax.set_ylabel(capitalised(SIMILARITIES[metric]))
    look.from_zero(ax)
    step_axis(ax, results)


def _by_tagger(results: Results, metrics: list[str], controls: bool = True) -> Figure | None:
    found = [(metric, tagger) for metric in metrics for tagger in results.groups(metric)]
    if not found:
        return None
    figure, axes = look.panels(len(found), columns=min(4, len(results.groups(found[0][0]))))
    for ax, (metric, tagger) in zip(axes, found, strict=True):
        _draw_layers(ax, results, metric, tagger, controls)
    return look.with_legend(figure)


@plot(
    "Fixed-rank CCA against its controls",
    "Similarity over the same number of directions at every step. Misaligned passages give chance. "
    "An untrained tagger shows what word identity alone gives: a rise that it shares need not be "
    "about the labels.",
)
def fixed_rank_cca(results: Results) -> Figure | None:
    return _by_tagger(results, [FIXED_RANK])


@plot(
    "SVCCA",
    "The mean canonical correlation between a layer and each tagger's hidden state. It depends on "
    "how many directions are kept, so read it with its controls below.",
)
def svcca(results: Results) -> Figure | None:
    return _by_tagger(results, ["svcca"], controls=False)


@plot(
    "SVCCA divided by its maximum",
    "As Saphra and Lopez plot it: the curve that reaches 1 first is the one that peaks first. "
    "Steps are linear here, to show the later part of training.",
)
def svcca_normalised(results: Results) -> Figure | None:
    layers = [layer for layer in results.layers("svcca") if layer != EMBEDDING]
    if not layers:
        return None
    figure, axes = look.panels(len(layers), size=(2.3, 1.6))
    for ax, layer in zip(axes, layers, strict=True):
        for i, tagger in enumerate(results.groups("svcca")):
            curve = results.curve("svcca", layer, tagger)
            label = f"{tagger_name(tagger)} tagger"
            draw_curve(ax, curve / curve.max(), look.colour(i + 2), label=label)
        ax.set(title=capitalised(layer_name(layer)), ylabel="SVCCA / its maximum")
        step_axis(ax, results, linear=True)
    return look.with_legend(figure)


@plot(
    "SVCCA against its controls",
    "A jump that the untrained control shares comes from the layer's activations, not from the "
    "labels.",
)
def svcca_controls(results: Results) -> Figure | None:
    return _by_tagger(results, ["svcca"])


@plot(
    "Directions that SVCCA keeps",
    "When activations collapse to a few directions, SVCCA rises against any tagger.",
)
def svcca_directions(results: Results) -> Figure | None:
    if not (layers := results.layers("svcca_directions")):
        return None
    figure, (ax,) = look.panels(size=(3.0, 1.6))
    for layer in layers:
        curve = results.curve("svcca_directions", layer)
        draw_curve(ax, curve, look.layer_colour(layer), label=layer_name(layer))
    ax.set_ylabel("Principal directions kept")
    look.from_zero(ax)
    step_axis(ax, results)
    return look.with_legend(figure)


@plot(
    "PWCCA and CKA",
    "Two more measures of the same states. Both give most weight to the directions of most "
    "variance; trust a pattern more if all the measures show it.",
)
def pwcca_and_cka(results: Results) -> Figure | None:
    return _by_tagger(results, ["pwcca", "cka"])


SECTION = Section(
    "Similarity to the taggers",
    [fixed_rank_cca, svcca, svcca_normalised, svcca_controls, svcca_directions, pwcca_and_cka],
    findings,
    [tagger_table],
    absent="Similarity to taggers was not measured.",
    headlines=3,
)
