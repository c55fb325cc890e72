"""The findings and figures on what silencing a group of units costs."""

from collections.abc import Iterator
from functools import partial
from math import inf
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from lm_dynamics.analyses.ablation import tables
from lm_dynamics.analyses.ablation.tables import ABLATION, GROUP_NAMES, SCORED, AblationSummary
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, Lead, Listing, Plot, Section, plot
from lm_dynamics.measures.control_groups import INCONCLUSIVE, NO_HARM, ROUND, VERDICT_GROUPS
from lm_dynamics.report import look, wording
from lm_dynamics.report.drawing import facets
from lm_dynamics.report.gains import UNLEARNED, has_learned
from lm_dynamics.report.layers import unit_name
from lm_dynamics.report.wording import MISSING, capitalised, count, counted, known, number

_POINTS = 100  # changes in probability are small, so they are shown in percentage points
_TEST = ["group", "tokens"]
_BARS = ["delta_p", "ci_low", "ci_high"]
_DOTS = {"fixed": "random groups", "matched": "matched groups"}
_Row = dict[Any, Any]  # of ablation.csv


def _group_name(results: Tables, group: str) -> str:
    return GROUP_NAMES[group].replace("unit", unit_name(results))


def _points(value: float) -> str:
    return number(_POINTS * value, "+.3g")


def _hurts(*verdicts: str) -> bool:
    return any(verdict.startswith("hurts") for verdict in verdicts)


def _order(row: _Row) -> tuple[bool, bool, float]:
    """What the user asked about comes first, then any positive result, then the nearest to one."""
    rank = next(filter(known, (row["fixed_rank"], row["rank"], inf)))
    return row["group"] != "named", not _hurts(row["verdict"], row["matched_verdict"]), rank


def findings(results: Tables) -> Iterator[Finding]:
    """The tests that do not open the page are also summed up there in one sentence."""
    about, rest = results.record(AblationSummary), dict[str, list[str]]()
    rows = sorted(results.rows(ABLATION, "delta_p").to_dict("records"), key=_order)
    for row in rows:
        hurts = _hurts(row["verdict"], row["matched_verdict"])
        clear, lead = hurts and has_learned(results), None
        if clear or row["group"] == "named":
            lead = Lead.NEEDED
        elif hurts or row is rows[0]:
            lead = Lead.USUAL
        else:
            rest.setdefault(GROUP_NAMES[row["group"]], []).append(SCORED[row["tokens"]])
        yield _effect(row, about, clear, lead)
    if rest:
        tests = ", or for ".join(f"the {group} on {' or '.join(on)}" for group, on in rest.items())
        sentence, size = f"No unusual harm was shown for {tests}.", sum(map(len, rest.values()))
        yield Finding(sentence, "ordinary_tests", size, lead=Lead.USUAL)


def _effect(row: _Row, about: AblationSummary | None, clear: bool, lead: Lead | None) -> Finding:
    """Means that stand beside a rank are of the tokens that gave the rank."""
    scored = {"all": "the true token", "final": "a sentence's last token"}[row["tokens"]]
    group = counted(row["size"], GROUP_NAMES[row["group"]].removesuffix("s"))
    members = about.groups.get(row["group"], []) if about else []
    if heads := [each for each in members if isinstance(each, tuple)]:
        group += f" ({wording.listed(f'{layer}:{head}' for layer, head in heads)}, as layer:head)"
    elif about:
        group += f" of layer {about.layer}"
    at_mean = about is not None and about.held_at == "mean"
    action = f"Holding the {group} at the mean" if at_mean else f"Silencing the {group}"
    # The control is the one that the group has beaten, if it has beaten only one.
    is_by_norm = _hurts(row["matched_verdict"]) and not _hurts(row["verdict"])
    kind = "fixed" if known(row["fixed_rank"]) and not is_by_norm else "matched"
    change, usual, passages = row["delta_p"], row["random_delta_p"], row["passages"]
    where, others = counted(int(passages), "passage"), "random group"
    if known(row["subset_delta_p"]):
        change, usual = row["subset_delta_p"], row[f"{kind}_delta_p"]
        passages, others = row["matched_passages"], _DOTS[kind].removesuffix("s")
        where = f"the {counted(int(passages), 'passage')} on which groups are ranked"
    roughly = "about " * bool(known(row["subset_delta_p"]) and about and about.ranking_words)
    against = f", against {roughly}{_points(usual)} for the average {others}" * known(usual)
    sentence = (
        f"{action} changes the probability of {scored} by {_points(change)} percentage points"
        f"{against} (in {where}).{_among_random(row)}{_among_matched(row)}"
    )
    sentence += UNLEARNED * (_hurts(row["verdict"], row["matched_verdict"]) and not clear)
    measure = f"delta_p_{row['group']}_{row['tokens']}"
    more = {"control": usual, "sample": passages, "figure": f"ablation_{kind}", "units": heads[:3]}
    return Finding(sentence, measure, change, clear=clear, lead=lead, **more)


def _standing(rank: Any, groups: int, kind: str) -> str:
    some = count(rank - 1) if rank > 1 else "none"
    return f"{some} of {counted(int(groups), 'group')} {kind} did as much harm or more"


def _among_random(row: _Row) -> str:
    if not known(rank := row["fixed_rank"]):
        return ""
    standing = _standing(rank, row["fixed_groups"], "of that size")
    if row["verdict"] == INCONCLUSIVE:
        return f" {capitalised(standing)}, but a verdict needs {VERDICT_GROUPS}."
    if row["verdict"] == NO_HARM:
        return f" {capitalised(standing)}, but the other controls show no clear harm."
    if _hurts(row["verdict"]):
        return f" That stands out: {standing}."
    return f" That is no unusual harm: {standing}."


def _among_matched(row: _Row) -> str:
    is_ranked = known(row["fixed_rank"])
    if not known(row["rank"]):
        return "" if is_ranked else " No fixed groups were run, so this is inconclusive."
    standing = _standing(row["rank"], row["matched_groups"], "with weights as large")
    is_ordinary = is_ranked and row["verdict"].startswith("no ")
    if _hurts(row["matched_verdict"]):
        if is_ordinary:
            return f" For the size of its weights, though, the harm is unusual: {standing}."
        return f" The size of its weights does not explain it: {standing}."
    if is_ordinary or row["matched_verdict"] == NO_HARM:
        return ""  # there is no effect for the weights to explain
    if row["matched_verdict"] != INCONCLUSIVE:
        return f" The size of its weights may explain it: {standing}."
    if row["is_matched"]:
        return f" {capitalised(standing)}, but a verdict needs {VERDICT_GROUPS} (analysis=full)."
    return (
        " The effect cannot be told apart from weight size: the groups nearest in weight differ "
        "from it there or share too many of its units, so its rank among them decides nothing."
    )


def _rank(rank: Any, groups: Any) -> str:
    return f"{count(rank)} of {count(groups + 1)}" if known(rank) else MISSING


def ablation_table(results: Tables) -> Listing:
    rows = [
        {
            "group": f"{_group_name(results, row['group'])} ({row['size']})",
            "tokens": row["tokens"],
            "ΔP, points": _points(row["delta_p"]),
            "95% interval": f"{_points(row['ci_low'])} to {_points(row['ci_high'])}",
            "Δ log P": number(row["delta_log_p"], "+.3f"),
            "Cohen's d": wording.signed(row["cohens_d"]),
            "t test": wording.p_value(row["p"]) if known(row["p"]) else MISSING,
            "rank, random": _rank(row["fixed_rank"], row["fixed_groups"]),
            "verdict": row["verdict"] if known(row["fixed_rank"]) else MISSING,
            "rank, matched": _rank(row["rank"], row["matched_groups"])
            + " (no fair match)" * bool(known(row["rank"]) and not row["is_matched"]),
            "norm ratio": number(row["norm_ratio"]),
            "beyond weight size": row["matched_verdict"] if known(row["rank"]) else MISSING,
        }
        for row in results.rows(ABLATION, "delta_p").to_dict("records")
    ]
    cells = pd.DataFrame(rows)
    title = "Effects: d and the t test are against a fresh random group for each passage"
    return Listing(title, cells.loc[:, (cells != MISSING).any()])


def methods(results: Tables) -> Iterator[str]:
    if not (about := results.record(AblationSummary)) or (rows := results.rows(ABLATION)).empty:
        return
    groups = wording.listed(f"the {GROUP_NAMES[group]}" for group in rows["group"].unique())
    fresh = ", beside a fresh random group for each passage" * any(rows["random_delta_p"].notna())
    groups += f" of layer {about.layer}" * (unit_name(results) != "head")
    warmup = f", each after {count(about.warmup_tokens)} of warm-up" * known(about.warmup_tokens)
    yield (
        f"We held {groups} at {'the mean' if about.held_at == 'mean' else 'zero'} on "
        f"{counted(about.passages, 'passage')} of {count(about.passage_tokens)} tokens{warmup}, "
        f"and took the change in the true token's probability{fresh} (Chien et al., 2021)."
    )
    if unit_name(results) == "head":
        slowest = "The slowest heads were the tenth of them, ten at most, with the largest areas. "
        yield slowest * ("slowest" in about.groups) + "Control groups were drawn from all layers."
    asked = results.config.get("analysis", {})
    share = asked.get("scored_share", 1)
    if share < 1 and list(about.groups) != ["named"]:
        yield (
            f"Every sentence-final token was scored, and a seeded {100 * share:g}% of the others"
            f"{' (all, for the named units)' * ('named' in about.groups)}."
        )
    controls = [
        f"{'up to ' * (rows[column].nunique() > 1)}{counted(int(most), noun)} {kind}"
        for column, noun, kind in (
            ("fixed_groups", "fixed random group", "of its size"),
            ("matched_groups", "group", "matched on outgoing weight norm"),
        )
        if (most := rows[column].max()) > 0
    ]
    if controls:
        passages = counted(int(rows["matched_passages"].max()), "passage")
        yield (
            f"On {passages} of {count(about.ranking_tokens)} "
            f"tokens, each group's harm was ranked among {', and among '.join(controls)} "
            "(one-sided, at p ≤ 0.05, uncorrected). A group was said to matter only if it also did "
            "harm over all passages, in a layer that improved the model's predictions."
        )
        if (rows["fixed_groups"] < asked.get("random_groups", 0))[rows["fixed_groups"] > 0].any():
            yield (
                f"Of {count(asked['random_groups'])} random groups, {ROUND} were read at a time, "
                "until the group could no longer pass, which leaves the test exact."
            )
        if about.ranking_words:
            yield (
                f"For those ranks alone, the softmax's sum was estimated from a weighted sample of "
                f"{count(about.ranking_words)} entries of the vocabulary, the same for every group."
            )


def _by_tokens(
    rows: pd.DataFrame, labels: Tables
) -> tuple[Figure, list[tuple[Axes, str, pd.DataFrame]]]:
    """A panel for each kind of token, with a place along it for each group."""
    figure, panels = facets(rows, "tokens", size=(2.5, 1.7))
    for ax, tokens, part in panels:
        names = [_group_name(labels, group).replace(" ", "\n") for group in part["group"].unique()]
        ax.set_xticks(np.arange(len(names)), names)
        ax.set(title=capitalised(SCORED[tokens]), ylabel="ΔP (percentage points)")
        ax.set_xlim(-0.6, len(names) - 0.4)
        ax.yaxis.set_major_formatter(look.short)
        look.zero_line(ax)
    return figure, panels


def _means(results: Tables) -> pd.DataFrame:
    return results.rows(ABLATION, "delta_p")[[*_TEST, *_BARS, *(f"random_{c}" for c in _BARS)]]


def _remark(results: Tables) -> str:
    held = ""
    if about := results.record(AblationSummary):
        held = "A silenced unit is held at its mean over the text. " * (about.held_at == "mean")
        if about.dead:
            held += f"No random group holds any of the {counted(about.dead, 'dead unit')}. "
    is_ranked = results.rows(ABLATION)[["rank", "fixed_rank"]].notna().to_numpy().any()
    advice = "judge by the ranks" if is_ranked else "there is no verdict"
    return f"{held}Almost any fixed group differs from fresh random ones, so {advice}."


@plot(
    _means,
    "Silencing each group",
    "The change in the true token's probability; below zero, the group was helping. Bars have 95% "
    "intervals over passages.",
    remark=_remark,
)
def ablation(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = _by_tokens(rows, labels)
    for ax, _, groups in panels:
        for prefix, offset, shade, label in (
            ("", -0.19, look.RED, "the group"),
            ("random_", 0.19, look.GREY, "a fresh random group for each passage"),
        ):
            x = np.arange(len(groups)) + offset
            mean, low, high = (_POINTS * groups[prefix + column] for column in _BARS)
            ax.bar(x, mean, 0.36, color=shade, label=label * bool(mean.count()))
            ax.vlines(x, low, high, color=look.INK, linewidth=1)
    return look.with_legend(figure)


def _ranked(results: Tables, filled: str, kinds: list[str]) -> pd.DataFrame:
    """Each group with a value in `filled`, and then the draws of `kinds` that rank it."""
    tests = results.rows(ABLATION, filled, "subset_delta_p")
    draws = results.rows(tables.ABLATION_DRAWS, "delta_p").merge(tests[_TEST])
    groups = tests.assign(kind="group", delta_p=tests["subset_delta_p"])
    columns = [*_TEST, "kind", "delta_p", "outgoing_norm"]
    return pd.concat([groups[columns], draws.loc[draws["kind"].isin(kinds), columns]])


def _dots(ax: Axes, x: ArrayLike, draws: pd.DataFrame, shade: str) -> None:
    if len(draws):
        label = _DOTS[draws["kind"].iloc[0]]
        ax.plot(x, _POINTS * draws["delta_p"], "o", color=shade, ms=2.6, mew=0, label=label)


def _diamond(ax: Axes, x: float, test: pd.DataFrame) -> None:
    ax.plot(x, _POINTS * test["delta_p"].iloc[0], "D", color=look.RED, ms=5, label="the group")


def _draw_ranks(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = _by_tokens(rows, labels)
    for ax, _, part in panels:
        for x, (_, test) in enumerate(part.groupby("group", sort=False)):
            _dots(ax, x + np.linspace(-0.22, 0.22, len(test) - 1), test.iloc[1:], look.GREY)
            _diamond(ax, x, test)
    return look.with_legend(figure)


ablation_fixed = Plot(
    "ablation_fixed",
    "Against random groups of the same size",
    "ΔP is the change in the true token's probability, so lower is more harm. A group stands out "
    "if there are 99 grey dots or more, and under 5% lie below it. All are scored on the same part "
    "of the passages, so the diamond can differ from the group's mean over all of them.",
    partial(_ranked, filled="fixed_rank", kinds=["fixed"]),
    _draw_ranks,
)
ablation_matched = Plot(
    "ablation_matched",
    "Against groups with weights as large",
    "Each grey dot is a fixed random group, drawn to match the outgoing weight norm. A group "
    "matters beyond its weights' size only if the match is fair and nearly all dots lie above it.",
    partial(_ranked, filled="rank", kinds=["matched"]),
    _draw_ranks,
)


@plot(
    partial(_ranked, filled="outgoing_norm", kinds=list(_DOTS)),
    "Effect against the size of the weights",
    "Every group that was ranked. A diamond that continues the trend of the dots does only "
    "as much harm as the size of its weights would suggest.",
)
def ablation_by_norm(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, _TEST, columns=rows["tokens"].nunique(), size=(2.5, 1.7))
    for ax, (group, tokens), test in panels:
        for kind, shade in (("fixed", look.GREY), ("matched", look.BLUE)):
            draws = test[test["kind"] == kind]
            _dots(ax, draws["outgoing_norm"], draws, shade)
        _diamond(ax, test["outgoing_norm"].iloc[0], test)
        ax.set(title=f"{capitalised(GROUP_NAMES[group])}, {SCORED[tokens]}")
        ax.set(xlabel="Mean outgoing norm", ylabel="ΔP (percentage points)")
        ax.yaxis.set_major_formatter(look.short)
    return look.with_legend(figure)


SECTIONS = [
    Section(
        "Ablation",
        [ablation, ablation_fixed, ablation_matched, ablation_by_norm],
        findings,
        [ablation_table],
        question="Does any group of units matter more than others?",
        methods=methods,
        references=[
            "Chien, Zhang and Honey (2021). Mapping the Timescale Organization of Neural Language "
            "Models. arXiv:2012.06717.",
        ],
        absent="No units were ablated.",
    )
]
