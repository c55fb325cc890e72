"""How training went: loss, perplexity and the learning rate."""

import pandas as pd
from matplotlib.figure import Figure

from lm_dynamics.core.outputs import SAMPLES
from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Listing, Section, plot
from lm_dynamics.report import look
from lm_dynamics.report.drawing import draw_curve, step_axis
from lm_dynamics.report.wording import count, counted, figures, known, listed, number

AXIS_LABELS = {
    "train_loss": "Training loss (nats per token)",
    "valid_perplexity": "Validation perplexity",
    "valid_bits_per_character": "Validation bits per character",
    "init_corpus_perplexity": "Perplexity on the earlier corpus",
    "learning_rate": "Learning rate",
}
_OPENINGS = {
    "running": "The run had not finished; it was last seen after",
    "interrupted": "The run was interrupted after",
    "failed": "The run failed after",
}


@plot(
    "Loss and perplexity",
    "Lower is better. The training loss is taken with dropout on, and under a sampled softmax if "
    "the recipe has one; validation is exact. Grey lines mark cuts of the learning rate.",
)
def learning_curves(results: Tables) -> Figure | None:
    metrics = [metric for metric in AXIS_LABELS if not results.curve(metric).empty]
    if "valid_bits_per_character" in metrics:
        metrics = [metric for metric in metrics if metric != "valid_perplexity"]
    if not metrics:
        return None
    figure, axes = look.panels(len(metrics))
    cuts = results.curve("rate_cut")
    for ax, metric in zip(axes, metrics, strict=True):
        draw_curve(ax, results.curve(metric), look.BLUE)
        if metric.endswith("_perplexity") or (metric == "learning_rate" and len(cuts) > 1):
            look.log_scale(ax, "y")
        elif metric == "learning_rate":
            look.from_zero(ax)
        ax.set_ylabel(AXIS_LABELS[metric])
        step_axis(ax, results, linear=True)
    return look.with_legend(figure)


def samples(results: Tables) -> Listing:
    rows = results.rows(SAMPLES)
    texts = rows["text"].astype(str).str.replace("\n", " ¶ ")
    cells = pd.DataFrame({"Step": rows["step"].map(count), "Seed": rows["seed"], "Text": texts})
    caption = "Drawn at temperature 1, with the same seeds at each step. ¶ marks the end token."
    return Listing("What the model writes", cells, [caption] * (not rows.empty))


def findings(results: Tables) -> list[str]:
    sentences = [_progress(results) + _scores(results) + _best(results)]
    cuts = results.curve("rate_cut")
    if not cuts.empty:
        steps = listed(map(count, cuts.index))
        sentences.append(
            f"The learning rate was cut at step{'s' * (len(cuts) > 1)} {steps}, "
            f"to {figures(cuts.iloc[-1])} in the end."
        )
    if (ngram := results.fact("ngram")) and results.training_finished:
        sentences.append(
            f"A {ngram['order']}-gram model of {count(ngram['training_tokens'])} training tokens "
            f"has a perplexity of {figures(ngram['test_perplexity'])} on the test split."
        )
    return sentences


def _progress(results: Tables) -> str:
    opening = _OPENINGS.get(results.fact("status"), "The model trained for")
    steps, tokens = results.fact("steps"), results.fact("tokens")
    if not known(steps):
        steps = max((int(curve.index[-1]) for curve in results.metric_curves.values()), default=0)
    seen = f" ({count(tokens)} tokens)" if tokens else ""
    return f"{opening} {counted(steps, 'step')}{seen}."


def _scores(results: Tables) -> str:
    scores = []
    # An unfinished run's summary holds scores of earlier weights than its last.
    finished = results.fact("status") not in _OPENINGS
    for split, name in (("valid", "validation"), ("test", "test")):
        perplexity = results.fact(f"{split}_perplexity")
        bits = results.fact(f"{split}_bits_per_character")
        if finished and known(perplexity):
            in_bits = f" ({number(bits)} bits per character)" if known(bits) else ""
            scores.append(f"{figures(perplexity)}{in_bits} on the {name} split")
    if scores:
        return f" Its perplexity is {listed(scores)}."
    curve = results.curve("valid_perplexity")
    if curve.empty:
        return ""
    last = f"{figures(curve.iloc[-1])}, at step {count(curve.index[-1])}"
    return f" Its last validation perplexity was {last}."


def _best(results: Tables) -> str:
    best = results.fact("best")
    if results.fact("status") != "finished" or not best or best["step"] == results.fact("steps"):
        return ""
    valid, test = (figures(best.get(f"{split}_perplexity")) for split in ("valid", "test"))
    return f" best.ckpt, from step {count(best['step'])}, has {valid} and {test}."


SECTION = Section(
    "Training",
    [learning_curves],
    findings,
    [samples],
    absent="No loss or perplexity was recorded.",
    kinds=("training",),
)
