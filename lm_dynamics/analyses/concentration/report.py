"""How concentrated gradients and activations are, and how that goes with word frequency."""

from collections.abc import Iterator
from math import nan

import pandas as pd

from lm_dynamics.analyses.concentration.claims import correlation_gain, correlation_signs
from lm_dynamics.analyses.concentration.figures import PLOTS, interval, rho_name
from lm_dynamics.analyses.concentration.tables import CORRELATION, ConcentrationSummary
from lm_dynamics.core.findings import Course, Finding, Lead
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Section
from lm_dynamics.report.drawing import at_step, has_steps
from lm_dynamics.report.gains import last_value, peak_step
from lm_dynamics.report.wording import capitalised, count, known, number, signed


def findings(results: Tables) -> Iterator[Finding | None]:
    if len(results.top_curve(CORRELATION, "all")):
        yield from (_correlation(results), _classes(results), _mean(results))


def _explained(signs: pd.DataFrame, step: int) -> str:
    return ", which may explain it" * bool(signs["correlated"][step] != signs["clear"][step])


def _correlation(results: Tables) -> Finding:
    rho = results.top_curve(CORRELATION, "all")
    types = results.top_curve(f"{CORRELATION}_types", "all")
    signs, step, peak = correlation_signs(results), rho.index[-1], peak_step(rho)
    verdicts = {1: "rises with", 0: "shows no clear correlation with", -1: "falls with"}
    sentence = (
        f"{capitalised(at_step(results, step))}, gradient concentration "
        f"{verdicts[int(signs['correlated'][step])]} the predicted word's frequency "
        f"({rho_name(results)} = {signed(rho[step])}, {count(types.get(step))} types"
        + f"; {signed(rho.iloc[0])} at step {count(rho.index[0])}" * (len(rho) > 1)
        + ")"
    )
    control = results.top_curve(CORRELATION, "all", "decoder_row")
    if step in control:
        sentence += f"; the decoder's rows alone give {signed(control[step])}"
        sentence += _explained(signs, step)
    low, high = interval(rho, types)
    if signs["correlated"][peak] > 0 and low[peak] > high[step]:
        sentence += f". It was highest at step {count(peak)}, at {signed(rho[peak])}"
        if peak in control:
            sentence += f" (decoder rows: {signed(control[peak])}{_explained(signs, peak)})"
    if step in (read := results.top_curve(f"input_{CORRELATION}", "all")):
        verb = "ends at" if has_steps(results) else "is"
        sentence += f". For the word read it {verb} {signed(read[step])}"
    is_run = results.kind == "training"
    return Finding(
        sentence + ".",
        "frequency_correlation",
        *(curve[step] for curve in (rho, low, high)),
        control=control.get(step, nan),
        sample=types.get(step, nan),
        clear=len(rho) > 1 and bool(signs["clear"][step]),
        step=step,
        lead=Lead.USUAL if is_run else Lead.SPARE,
        figure="frequency_correlation_by_class" * is_run,
    )


def _classes(results: Tables) -> Finding | None:
    parts, ends = [], {}
    for group in ("closed", "open"):
        rho = results.top_curve(CORRELATION, group)
        if len(rho) > 1:
            types = results.top_curve(f"{CORRELATION}_types", group).max()
            rows = results.top_curve(CORRELATION, group, "decoder_row").get(rho.index[-1])
            peak, ends[group] = peak_step(rho), rho.iloc[-1]
            course = "never clearly rises"
            if correlation_signs(results, group)["correlated"][peak] > 0:
                course = f"is highest at step {count(peak)} ({signed(rho.max())})"
            parts.append(
                f"among {count(types)} {group}-class types the correlation {course} and ends at "
                f"{signed(rho.iloc[-1])}"
                + ("" if rows is None else f" (decoder rows: {signed(rows)})")
            )
    sentence, gap = (
        capitalised("; ".join(parts)) + ".",
        ends.get("closed", nan) - ends.get("open", nan),
    )
    return Finding(sentence, "closed_less_open_correlation", gap) if parts else None


def _mean(results: Tables) -> Finding | None:
    mean = results.top_curve("gradient_concentration", "all")
    if len(mean) < 2:
        return None
    first, last = (f"{number(mean.iloc[i], '.3f')} at step {count(mean.index[i])}" for i in (0, -1))
    sentence = f"Mean gradient concentration went from {first} to {last}"
    rows = results.top_curve("gradient_concentration", "all", "decoder_row").reindex(mean.index)
    if known(*(ends := rows.iloc[[0, -1]])):
        sentence += f" (decoder rows: {' to '.join(number(end, '.3f') for end in ends)})"
    return Finding(sentence + ".", "gradient_concentration", mean.iloc[-1], control=rows.iloc[-1])


def courses(results: Tables) -> Iterator[Course]:
    rho, rows = (results.top_curve(CORRELATION, "all", name) for name in ("", "decoder_row"))
    control = "decoder rows", last_value(rows)
    yield Course("frequency correlation", rho, correlation_gain(results).step, signed, control)


def methods(results: Tables) -> Iterator[str]:
    if about := results.record(ConcentrationSummary):
        vectors = "gradients and " * bool(results.metric_layers("gradient_concentration"))
        yield (
            f"We measured the concentration (L2 norm over L1 norm) of {vectors}activations for "
            f"{count(about.types)} word types, and its rank correlation with word frequency "
            "(Saphra & Lopez, 2018)."
        )


SECTIONS = [
    Section(
        "Concentration",
        PLOTS,
        findings,
        question="Are frequent words' gradients more concentrated?",
        methods=methods,
        references=["Saphra and Lopez (2018). Language Models Learn POS First."],
        courses=courses,
        absent="Concentration was not measured.",
        kinds=("training", "analysis"),
    )
]
