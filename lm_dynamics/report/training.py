"""How training went: loss, perplexity and the learning rate."""

from collections.abc import Iterator
from math import nan

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.outputs import SAMPLES
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Finding, Lead, Listing, Section, plot
from lm_dynamics.core.summary import About
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, facets, metric_rows, step_axis
from lm_dynamics.report.gains import loss_course
from lm_dynamics.report.wording import count, counted, figures, known, listed, number

AXIS_LABELS = {
    "train_loss": "Training loss (nats per token)",
    "valid_perplexity": "Validation perplexity",
    "valid_bits_per_character": "Validation bits per character",
    "valid_bits_per_byte": "Validation bits per byte",
    "init_corpus_perplexity": "Perplexity on the earlier corpus",
    "learning_rate": "Learning rate",
}
_OPENINGS = {
    "running": "The run had not finished; it was last seen after",
    "interrupted": "The run was interrupted after",
    "failed": "The run failed after",
}


def _curves(results: Tables) -> pd.DataFrame:
    rows = metric_rows(results, *AXIS_LABELS)[["metric", "step", "value"]]
    # The validation curves all have one shape, so only the usual one for the level is drawn.
    usual = {"char": "valid_bits_per_character", "subword": "valid_bits_per_byte"}
    metrics, wanted = rows["metric"], usual.get(results.about.level or "")
    shown = wanted if (metrics == wanted).any() else "valid_perplexity"
    return rows[(metrics == shown) | ~metrics.str.startswith("valid_")]


@plot(
    _curves,
    "Loss and perplexity",
    "A lower loss is better. The training loss is taken with any dropout on, and under a sampled "
    "softmax if the recipe has one.",
    marks={"Validation is exact.": "metric.str.startswith('valid_')"},
    remark=lambda run: "Grey lines mark cuts of the rate." * bool(len(run.curve("rate_cut"))),
)
def learning_curves(rows: pd.DataFrame, labels: Tables) -> Figure:
    figure, panels = facets(rows, "metric")
    for ax, metric, curve in panels:
        draw_curve(ax, curve.set_index("step")["value"], look.BLUE)
        is_rate = metric == "learning_rate"
        if metric.endswith("_perplexity") or (is_rate and len(labels.curve("rate_cut")) > 1):
            look.log_scale(ax, "y")
        elif is_rate:
            look.from_zero(ax)
        ax.set_ylabel(AXIS_LABELS[metric])
        step_axis(ax, labels, linear=True)
    return look.with_legend(figure)


def samples(results: Tables) -> Listing:
    rows = results.rows(SAMPLES)
    texts = rows["text"].astype(str).str.replace("\n", " ¶ ")
    cells = pd.DataFrame({"Step": rows["step"].map(count), "Seed": rows["seed"], "Text": texts})
    caption = "Drawn at temperature 1, with the same seeds at each step. ¶ marks the end token."
    return Listing("What the model writes", cells, [caption] * (not rows.empty))


def findings(results: Tables) -> Iterator[Finding]:
    about, valid = results.about, results.curve("valid_perplexity")
    scores, perplexity = _scores(about, valid)
    sentence = _progress(results) + scores + _best(about)
    yield Finding(sentence, "perplexity", perplexity, lead=Lead.USUAL)
    if len(valid) > 1:
        step, first = int(valid.index[0]), valid.iloc[0]
        sentence = f"At step {step:,}, its validation perplexity was {figures(first)}."
        yield Finding(sentence, "first_perplexity", first, step=step, lead=Lead.SPARE)
    if len(cuts := results.curve("rate_cut")):
        steps = f"step{'s' * (len(cuts) > 1)} {listed(map(count, cuts.index))}"
        sentence = f"The learning rate was cut at {steps}, to {figures(cuts.iloc[-1])} in the end."
        yield Finding(sentence, "learning_rate", cuts.iloc[-1], step=int(cuts.index[-1]))
    if (ngram := about.ngram) and ngram.test_perplexity and results.training_finished:
        sentence = (
            f"A {ngram.order}-gram model of {count(ngram.training_tokens)} training tokens has a "
            f"perplexity of {figures(ngram.test_perplexity)} on the test split."
        )
        yield Finding(sentence, "ngram_perplexity", ngram.test_perplexity)


def _progress(results: Tables) -> str:
    about = results.about
    if (steps := about.steps) is None:
        steps = max((int(curve.index[-1]) for curve in results.metric_curves.values()), default=0)
    seen = f" ({count(about.tokens)} tokens)" if about.tokens else ""
    opening = _OPENINGS.get(about.status or "", "The model trained for")
    return f"{opening} {counted(steps, 'step')}{seen}."


def _scores(about: About, valid: pd.Series) -> tuple[str, float]:
    """A sentence, and the first perplexity that it gives."""
    unit = "character" if about.level == "char" else "byte"
    splits = {
        name: (getattr(about, f"{key}_perplexity"), getattr(about, f"{key}_bits_per_{unit}"))
        for name, key in (("validation", "valid"), ("test", "test"))
    }
    scores = [
        f"{figures(ppl)}{f' ({number(bits)} bits per {unit})' * known(bits)} on the {name} split"
        for name, (ppl, bits) in splits.items()
        if known(ppl)
    ]
    # An unfinished run's summary holds scores of earlier weights than its last.
    if scores and about.status not in _OPENINGS:
        return f" Its perplexity is {listed(scores)}.", about.valid_perplexity or nan
    if valid.empty:
        return "", nan
    last = f"{figures(valid.iloc[-1])}, at step {count(valid.index[-1])}"
    return f" Its last validation perplexity was {last}.", valid.iloc[-1]


def _best(about: About) -> str:
    if about.status != "finished" or not (best := about.best) or best.step == about.steps:
        return ""
    valid, test = figures(best.valid_perplexity), figures(best.test_perplexity)
    return f" best.ckpt, from step {count(best.step)}, has {valid} and {test}."


SECTION = Section(
    "Training",
    [learning_curves],
    findings,
    [samples],
    question="How well does it predict?",
    courses=lambda results: [loss_course("training loss", results.curve("train_loss"))],
    kinds=("training",),
    absent="No loss or perplexity was recorded.",
)
