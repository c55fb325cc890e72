"""The findings and figures on slow directions."""

from collections.abc import Iterator
from dataclasses import replace
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.analyses.directions import tables
from lm_dynamics.analyses.directions.tables import COSTS, DIRECTIONS, GROUPS, DirectionSummary
from lm_dynamics.analyses.features.report import ranked, tracks
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import HOW_FAR, WHAT_UNITS_DO, Finding, Lead, Listing, Section, plot
from lm_dynamics.measures.control_groups import INCONCLUSIVE, NO_HARM, VERDICT_GROUPS
from lm_dynamics.measures.windows import FAINTEST
from lm_dynamics.report import look
from lm_dynamics.report.drawing import facets
from lm_dynamics.report.gains import doubt_if_unlearned
from lm_dynamics.report.layers import layer_axis, site_name
from lm_dynamics.report.wording import count, counted, listed, number, percent

GROUP_NAMES = {
    "slow": "slowest directions",
    "dimension": "slowest dimensions",
    "untrained": "untrained model",
    "fast": "fastest directions",
}
_COLOURS = {"slow": look.BLUE, "dimension": look.RED, "untrained": look.GREY, "fast": look.GREEN}
_TEXTS = {tables.FIRST_TEXT: "Held-out trials", tables.SECOND_TEXT: "Second text"}
_HURTS = "hurts more than random groups"
_VERDICTS = {
    _HURTS: "more than random ones cost",
    NO_HARM: "no clear harm",
    INCONCLUSIVE: "inconclusive, since any direction of that variance is much the same one",
}
_TERMS = (
    "A direction is a weighted sum of a layer's dimensions. Its area is the mean share that it "
    "keeps of the difference between two contexts, while both go on with the same text. It is "
    "learned if the effect of one swapped token falls with distance, and both that effect and the "
    "area are clearly above an untrained model's."
)


def _slow(results: Tables, **equal: Any) -> pd.DataFrame:
    return results.rows(DIRECTIONS, kind="slow", **equal)


def _how_many(n: int) -> str:
    return {0: "none is", 1: "1 is"}.get(n, f"{n} are")


def _verdict(verdict: str) -> str:
    return _VERDICTS.get(verdict, "no more than random ones cost")


def findings(results: Tables) -> Iterator[Finding]:
    """None is clear unless it is about a learned direction, of a model that has learned."""
    for finding in filter(None, (f(results) for f in (_areas, _totals, _tracked, _cost))):
        yield replace(doubt_if_unlearned(finding, results), kind="direction")


def _areas(results: Tables) -> Finding | None:
    if (slow := _slow(results, layer=(layer := results.studied_layer))).empty:
        return None
    rows = results.rows(GROUPS, layer=layer).set_index(["text", "group"])
    own: Any = rows.loc[(tables.FIRST_TEXT, "slow")]
    areas = rows["area"].map(number)
    beside = {"dimension": "slowest single dimensions", "fast": "fastest directions"}
    others = [
        f"{area} for {'its ' + beside[group] if group in beside else 'an untrained model'}"
        for group, area in areas[tables.FIRST_TEXT].drop("slow").items()
    ]
    sentence = (
        f"On held-out trials, the mean area of the {counted(len(slow), 'slowest direction')} of "
        f"layer {layer} is {number(own['area'])} (95% interval "
        f"{number(own['ci_low'])} to {number(own['ci_high'])}), against {listed(others)}."
    )
    if tables.SECOND_TEXT in areas:
        second = areas[tables.SECOND_TEXT]
        sentence += (
            f" On the second text it is {second['slow']} (untrained: {second['untrained']})."
        )
    learned = slow.loc[slow["learned"].astype(bool), "direction"].tolist()
    sentence += f" Of the slow directions, {_how_many(len(learned))} learned."
    return Finding(
        sentence,
        "slow_direction_area",
        *own[["area", "ci_low", "ci_high"]],
        control=rows["area"][tables.FIRST_TEXT, "untrained"],
        sample=about.held_out_trials if (about := results.record(DirectionSummary)) else np.nan,
        clear=bool(learned),
        units=[(layer, direction) for direction in learned[:1]],
        lead=Lead.NEEDED,
        figure=direction_curves.name,
        terms=_TERMS,
    )


def _totals(results: Tables) -> Finding | None:
    slow, learned = _slow(results), _slow(results, learned=True)
    if set(slow["layer"]) <= {results.studied_layer}:
        return None
    layers = learned["layer"].unique()
    where = f", in layer{'s' * (len(layers) > 1)} {listed(layers)}" if len(layers) else ""
    some = _how_many(len(learned))
    sentence = f"Of the {len(slow)} slow directions of all layers, {some} learned{where}."
    return Finding(
        sentence, "learned_directions", len(learned), sample=len(slow), clear=bool(where)
    )


def _tracked(results: Tables) -> Finding | None:
    """The closest feature of any learned direction."""
    pair = ["layer", "direction"]
    rows = results.rows(tables.FEATURES).merge(_slow(results, learned=True)[pair], on=pair)
    if rows.empty:
        return None
    row, tried = ranked(rows).to_dict("records")[0], counted(rows["feature"].nunique(), "feature")
    if not row["selective"]:
        sentence = f"No learned direction passed the control for any of {tried}."
        return Finding(sentence, "feature_of_direction", question=WHAT_UNITS_DO)
    return Finding(
        f"The most selective learned direction, direction {row['direction']} of layer "
        f"{row['layer']}, {tracks(row)}.",
        "feature_of_direction",
        *(row[name] for name in ("score", "score_low", "score_high")),
        control=row["control"],
        clear=True,
        units=[(row["layer"], row["direction"])],
        question=WHAT_UNITS_DO,
        lead=Lead.USUAL,
    )


def _cost(results: Tables) -> Finding | None:
    """Of all together. That is one test, where each direction's own would be several."""
    if (rows := results.rows(COSTS)).empty:
        return None
    row, slow = rows.to_dict("records")[-1], _slow(results, layer=results.studied_layer)
    cost = [row[name] for name in ("cost", "ci_low", "ci_high")]
    amount, low, high, random = (number(x, "z.3f") for x in (*cost, row["random_cost"]))
    sentence = (
        f"Holding the {counted(len(slow), 'slowest direction')} of layer {row['layer']} at the "
        f"mean changes the loss by {amount} nats a token (95% interval {low} to {high}), "
        f"against {random} for as many random directions of the same variance. That is "
        f"{_verdict(row['verdict'])}: {row['rank'] - 1} of {row['draws']} cost as much or more."
    )
    about = {"control": row["random_cost"], "sample": row["draws"], "question": WHAT_UNITS_DO}
    is_clear = row["verdict"] == _HURTS and bool(slow["learned"].any())
    about |= {"clear": is_clear, "lead": Lead.NEEDED if is_clear else None}
    return Finding(sentence, "cost_of_directions", *cost, figure=direction_costs.name, **about)


def methods(results: Tables) -> Iterator[str]:
    if not (about := results.record(DirectionSummary)):
        return
    second = f" and {count(about.second_text_trials)} of a second text"
    yield (
        f"Slow directions of each layer's {site_name(results)} were the generalised eigenvectors "
        "of the second moments of the intact-less-random differences after the onset against those "
        "before it, with each dimension scaled by its difference before the onset and the earlier "
        f"moments shrunk {percent(about.shrinkage)} to the identity. They were fitted on "
        f"{count(about.fitted_trials)} trials, and up to {_slow(results)['direction'].max() + 1} "
        f"at each end were measured on {count(about.held_out_trials)} others"
        f"{second * bool(about.second_text_trials)}, as were those of an untrained model. All were "
        "read after the map's warm-up."
    )
    if about.swap_tokens:
        times, (before, after) = f"{about.margin:g} times " * (about.margin != 1), about.swap_tokens
        yield (
            f"A direction was learned if its word-swap window ({count(about.swaps)} passages, with "
            f"{before} {results.token_name} before the swap and {after} after) fell with distance, "
            "more steeply than any flat one of the untrained model, if its far end lay above "
            f"{times}that of the untrained direction in the same place, and if its area lay above "
            f"{times}that of every slow direction of "
            f"{counted(about.untrained_models, 'untrained model')}, each by its whole 95% interval."
        )
    if len(scored := results.rows(COSTS)["tokens"]):
        yield (
            f"On {count(about.passages)} passages of {count(about.passage_tokens)} "
            f"{results.token_name}, we held the slow directions' coordinates at their means, "
            f"together ({count(scored.iloc[-1])} tokens scored) and alone "
            f"({count(scored.iloc[0])}), leaving the other directions' as they were. The rise in "
            f"loss was ranked among up to {VERDICT_GROUPS} random directions of the same variance: "
            "the same ones, turned within bands of the standardised activations' principal axes "
            f"whose variances lay within a factor of {about.band:g}."
        )


def _style(group: str) -> dict[str, Any]:
    line = "--" if group == "untrained" else "-"
    return {"color": _COLOURS[group], "linestyle": line, "label": GROUP_NAMES[group]}


def group_curves(results: Tables, measure: str, layer: int) -> dict[str, np.ndarray]:
    """By group, each member's `difference` or `window`."""
    curves = {g: results.array(tables.ARRAYS, f"{g}_{measure}_{layer}") for g in GROUP_NAMES}
    return {group: rows for group, rows in curves.items() if rows is not None}


def _mean_curves(results: Tables) -> pd.DataFrame | None:
    parts = []
    for measure in ("difference", "window"):
        for group, curves in group_curves(results, measure, results.studied_layer).items():
            mean = pd.DataFrame(curves).mean().rename_axis("position").reset_index(name="value")
            if measure == "difference":
                mean["position"] = results[tables.ARRAYS]["positions"]
            else:
                mean = mean[(mean["position"] > 0) & (mean["value"] > FAINTEST)]
            parts.append(mean.assign(measure=measure, group=group))
    return pd.concat(parts) if parts else None


@plot(
    _mean_curves,
    "How the studied layer's directions forget",
    "Each line is the mean of a group, on text that the directions were not fitted on. The "
    "difference is that between a true and a random context, over its size before the onset.",
    marks={
        "The window is the change after one token is swapped, over that between unrelated "
        "passages.": "measure == 'window'"
    },
)
def direction_curves(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "measure", size=(2.2, 1.7))
    for ax, measure, part in panels:
        for group, curve in part.groupby("group", sort=False):
            ax.plot(curve["position"], curve["value"], **_style(str(group)))
        if measure == "difference":
            ax.set(xlabel=f"Position ({labels.token_name} from the onset)", ylabel="Difference")
            look.from_zero(ax)
        else:
            ax.set(xlabel=f"Distance from the swap ({labels.token_name})", ylabel="Window")
            look.log_scale(ax, "x")
            look.log_scale(ax, "y")
    return look.with_legend(figure)


@plot(
    methodcaller("rows", GROUPS),
    "The area of directions and of single dimensions, by layer",
    "Each point is the mean of a group, with its 95% interval over trials. Memory that is spread "
    "over dimensions puts the slowest directions above the slowest dimensions.",
)
def direction_areas(rows: pd.DataFrame, _: Tables) -> Figure:
    figure, panels = facets(rows, "text", size=(2.2, 1.7))
    for ax, text, part in panels:
        for group in (group for group in GROUP_NAMES if group in set(part["group"])):
            points = part[part["group"] == group]
            ax.plot(points["layer"], points["area"], marker="o", **_style(group))
            ax.vlines(points["layer"], points["ci_low"], points["ci_high"], _COLOURS[group])
        ax.set(title=_TEXTS[text], ylabel="Area", ylim=(0, 1.07 * rows["ci_high"].max() or 1))
        layer_axis(ax)
    return look.with_legend(figure)


@plot(
    methodcaller("rows", COSTS),
    "What holding slow directions costs",
    "Points are the rise in loss with each slow direction of the studied layer held at its mean, "
    "and with all of them held, with 95% intervals over passages. Grey bars span the costs of "
    "random directions of the same variance, on the same tokens. For all together, more "
    "tokens are scored.",
)
def direction_costs(rows: pd.DataFrame, _: Tables) -> Figure:
    figure, (ax,) = look.panels(size=(2.4, 1.7))
    x, grey = np.arange(len(rows)), "#D0D0D0"
    ax.vlines(x, rows["random_low"], rows["random_high"], grey, linewidth=6, label="random")
    ax.vlines(x, rows["ci_low"], rows["ci_high"], look.BLUE)
    ax.plot(x, rows["cost"], "o", color=look.BLUE, label="slow")
    ticks = x[:-1][:: -(-len(x) // 8)]
    ax.set_xticks([*ticks, x[-1]], [*map(str, ticks), "all"])
    ax.set(xlabel="Direction", ylabel="Rise in loss (nats)", xlim=(-0.5, len(x) - 0.5))
    look.zero_line(ax)
    return look.with_legend(figure)


def _listing(results: Tables) -> Listing:
    rows = results.rows(DIRECTIONS, layer=results.studied_layer)
    cells = rows[["direction", "kind"]].assign(learned=np.where(rows["learned"], "yes", "no"))
    for name, form in (("area", ".2f"), ("second_text_area", ".2f"), ("far", ".3f")):
        if rows[name].notna().any():
            pairs = zip(rows[name], rows[f"untrained_{name}"], strict=True)
            both = [f"{number(own, form)} ({number(theirs, form)})" for own, theirs in pairs]
            cells[f"{name.replace('_', ' ')} (untrained)"] = both
    return Listing(f"The directions of layer {results.studied_layer}", cells)


SECTIONS = [
    Section(
        "Slow directions",
        [direction_curves, direction_areas, direction_costs],
        findings,
        [_listing],
        question=HOW_FAR,
        methods=methods,
    )
]
