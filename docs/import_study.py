"""Takes the folder of a `make replicate` into claims.md: its statistics, tables and figures.

python docs/import_study.py runs/replicate
"""

import argparse
import shutil
from pathlib import Path

import generate_claims as claims

from lm_dynamics.analyses.effects.claims import compared_dependence
from lm_dynamics.analyses.over_training.tables import OVER_TRAINING_LAYERS
from lm_dynamics.report import look
from lm_dynamics.report.overlays import overlaid, overlay_rows, top_panel
from lm_dynamics.study.comparison import read_comparison
from lm_dynamics.study.report import compared_onsets

FOLLOWED = "lstm_fast"  # whose curves are drawn, since it has learned the most
TAGGERS = {"pos": "Top layer against the POS tagger", "topic": "Top layer against the topic tagger"}
# For each panel: its title, what it measures, and the part that gives it for an LSTM and a GRU.
ACROSS_MODELS = [
    ("The hierarchy of layers", "r at the onset, bottom layer less top", ["C1a", "C9a"]),
    ("Long units", "Share of the top layer", ["C2b", "C9c"]),
]


def similarity(comparison):
    panels = [
        top_panel(title, "Fixed-rank CCA", "fixed_rank_cca", tagger, "untrained")
        for tagger, title in TAGGERS.items()
    ]
    return overlaid(overlay_rows(comparison.of("training"), panels))


def across_models(table):
    models = claims.TRAINED + claims.PRETRAINED
    figure, axes = look.panels(len(ACROSS_MODELS), size=(3.0, 1.8))
    for ax, (title, label, parts) in zip(axes, ACROSS_MODELS, strict=True):
        rows = table[table["part"].isin(parts)]
        y = rows["model"].map(models.index)
        ax.hlines(y, rows["ci_low"], rows["ci_high"], color=look.BLUE)
        ax.plot(rows["value"], y, "o", color=look.BLUE, ms=4, label="mean, with its 95% interval")
        ax.plot(rows["control"], y, "x", color=look.GREY, ms=4, label="untrained control")
        published = float(rows["published"].iloc[0])
        ax.axvline(published, color=look.RED, lw=0.8, ls="--", label="the paper's word LSTM")
        ax.set_yticks(range(len(models)), models, size=7)
        ax.set(title=title, xlabel=label, ylim=(len(models) - 0.5, -0.5))
    return look.with_legend(figure)


def take_statistics(out, kept):
    """A model's seeds replace all of its earlier ones."""
    if not any(out.glob(f"runs/{FOLLOWED}-*/{OVER_TRAINING_LAYERS.file}")):
        raise SystemExit(f"{out} has no analysed run of {FOLLOWED}.\nName the out of study=full.")
    for model in claims.TRAINED + claims.PRETRAINED:
        if new := list(out.glob(f"statistics/{model}-*.csv")):
            for old in list(kept.glob(f"{model}-*.csv")):
                old.unlink()
            for path in new:
                shutil.copy(path, kept)


def main(out):
    take_statistics(out, claims.STUDY / "statistics")
    claims.write(tables := claims.judged())
    folders = sorted(out.glob(f"runs/{FOLLOWED}-*"))
    comparison = read_comparison(folders, dict.fromkeys(folders, FOLLOWED))
    comparison.tables.update(tables)
    with look.house_style():
        figures = {
            "similarity": similarity(comparison),
            "onsets": compared_onsets.draw(compared_onsets.table(comparison), None),
            "dependence": compared_dependence.draw(compared_dependence.table(comparison), None),
            "timescales": across_models(tables["claims.csv"]),
        }
    for name, figure in figures.items():
        image = claims.PAGE.parent / "images" / f"study_{name}.png"
        image.write_bytes(look.rendered(figure, "png", dpi=150))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    main(parser.parse_args().out)
