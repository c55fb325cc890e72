"""What the probes of n-grams, word acquisition and recall add to a run on WikiText-2.

python -m benchmarks.behaviour --data FOLDER [--experiment wikitext2] [--large]

No whole run is trained: the probes' preparation, one snapshot's work and their part of the report
are timed beside some training steps, and multiplied. `--large` also counts n-grams in 100M tokens.
"""

import argparse
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.training import Enough, prepared
from lm_dynamics.analyses import ANALYSES, ProbeSettings
from lm_dynamics.analyses.acquisition.curves import derived
from lm_dynamics.core.metrics import rows_table
from lm_dynamics.core.results import Tables
from lm_dynamics.measures.ngram import ngram_log_probabilities
from lm_dynamics.pipeline.suite import ProbeSuite
from lm_dynamics.report.page import Frame
from lm_dynamics.report.writing import contents_of, write_contents

NAMES = ("ngrams", "acquisition", "recall")
OURS = [analysis for analysis in ANALYSES if analysis.name in NAMES]


def timed(work, *arguments, **more):
    start = process_time()
    result = work(*arguments, **more)
    return process_time() - start, result


class Between(pl.Callback):
    """Times training steps, and after every twentieth the probes, until it has enough of both."""

    def __init__(self, probe, rounds):
        self.probe, self.rounds, self.updates, self.snapshots = probe, rounds, [], []
        self.clock = process_time()

    def on_train_batch_end(self, *_):
        self.updates.append(process_time() - self.clock)
        if len(self.updates) % 20 == 0:
            seconds, self.measured = timed(self.probe)
            self.snapshots.append(seconds)
            if len(self.snapshots) == self.rounds:
                raise Enough
        self.clock = process_time()


def report(rows, records, steps):
    """For 1,500 made-up learning curves, which the concentration probe would have recorded."""
    frequencies, metrics = np.geomspace(1e5, 5, 1500), [rows_table(rows, n, 0) for n in steps]
    types = pd.DataFrame({"word": map(str, range(1500)), "frequency": frequencies, "chance": 15.0})
    types = types.assign(tag="", word_class="", length=4, occurrences=8)
    words = [types.assign(step=n, surprisal=4 + 11 / (1 + n * frequencies / 1e5)) for n in steps]
    tables = {"metrics.csv": pd.concat(metrics), "probes/words.jsonl": pd.concat(words)}
    tables |= {"summary.json": {"kind": "training", "probes": records}}
    contents = contents_of(tables | derived(Tables(tables)), OURS)
    ours = [each for each in contents.sections if each[0] in NAMES]
    with TemporaryDirectory() as out:
        write_contents(Path(out), Frame("", "", [], []), replace(contents, sections=ours))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds wikitext-2/")
    parser.add_argument("--experiment", default="wikitext2", choices=["wikitext2", "demo"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--large", action="store_true")
    args = parser.parse_args()
    overrides = [f"experiment={args.experiment}", "probes=none", "probes.enabled=false"]
    overrides += [f"data.path={args.data / 'wikitext-2'}"] * (args.experiment == "wikitext2")
    with prepared(overrides) as run, suppress(Enough):
        torch.set_num_threads(1)
        corpus, model, steps = run.corpus, run.module.model, sorted(run.probe_steps)
        run.probe_steps.clear()
        arguments = corpus.held_out(), model, ProbeSettings(taggers=[]), None
        ProbeSuite([], *arguments)  # the first call also fills caches
        shared, _ = timed(ProbeSuite, [], *arguments)
        whole, suite = timed(ProbeSuite, OURS, *arguments, corpus=corpus)
        run.fit([clock := Between(lambda: suite.measure(model), args.rounds)])
    snapshots, updates, measured = clock.snapshots, clock.updates, clock.measured
    drawing, _ = timed(report, measured.rows, suite.records, steps)
    added = whole - shared + len(steps) * median(snapshots) + drawing
    training = steps[-1] * median(updates)
    print(f"preparation {whole - shared:.2f} s, report {drawing:.2f} s")
    print(f"{len(steps)} snapshots of {median(snapshots):.2f} s: {added:.1f} s in all")
    print(f"{steps[-1]:,} steps of {median(updates):.3f} s: {training:,.0f} s")
    print(f"added to its steps: {added / training:.2%} (target on WikiText-2: under 2%)")
    if args.large:
        # Stretches of 4 tokens in random order, so that new n-grams keep coming.
        pieces, rng = sliding_window_view(corpus.train.ids, 4), np.random.default_rng(0)
        train = pieces[rng.integers(len(pieces), size=25_000_000)].ravel()
        grams = sliding_window_view(corpus.valid.ids[:4000], 5)
        tracemalloc.start()
        seconds, _ = timed(ngram_log_probabilities, train, grams, len(corpus.vocabulary))
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        print(f"n-grams of {len(train):,} tokens: {seconds:.0f} s and {peak:.0f} MB")


if __name__ == "__main__":
    main()
