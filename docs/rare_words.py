"""Scores the test split by word frequency in the two LSTMs of Q8, in short and in long passages.

python docs/rare_words.py runs/replicate
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import lm_dynamics
from lm_dynamics.core.tables import write_table
from lm_dynamics.pipeline.held_out import past_runs
from lm_dynamics.text.corpus import prepare_corpus

TABLE = Path(__file__).with_name("study") / "rare_words.csv"
MODELS = ("lstm_matched", "lstm_timescales")
LENGTHS, WARMUP = (128, 8192), 16  # the shorter length and the warm-up are those of the probes
BANDS = (0, 100, 1000, 10_000)  # the fewest occurrences in the training split


def by_frequency(model, lengths=LENGTHS):
    """Every length scores the same tokens: those that follow the warm-up of a short passage."""
    data = next(past_runs(model)).data
    corpus = prepare_corpus(data, "word", model.vocabulary, model.tokenizer)
    whole = np.lcm.reduce(lengths)
    ids = np.asarray(corpus.test.ids[: len(corpus.test.ids) // whole * whole], np.int64)
    is_scored = (np.arange(len(ids)) % min(lengths) >= WARMUP) & (
        ids != model.vocabulary.unknown_id
    )
    bands = np.take(BANDS, np.digitize(corpus.token_counts[ids], BANDS) - 1)
    for length in lengths:
        scores = model.network.score(ids.reshape(-1, length)).flatten().double().numpy()
        rows = pd.DataFrame({"length": length, "band": bands, "nats": scores})[is_scored]
        yield rows.groupby(["length", "band"], as_index=False)["nats"].mean()


def main(out):
    tables = [
        rows.assign(model=name, run=run)
        for name in MODELS
        for run in sorted(finished.stem for finished in out.glob(f"statistics/{name}-*.csv"))
        for rows in by_frequency(lm_dynamics.load(out / "runs" / run / "checkpoints/best.ckpt"))
    ]
    if {name for rows in tables for name in rows["model"]} != set(MODELS):
        raise SystemExit(f"{out} lacks {' or '.join(MODELS)}.\nName the out of make replicate.")
    write_table(TABLE, pd.concat(tables))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    main(parser.parse_args().out)
