"""Scoring minimal pairs and sweeping every unit, against plain PyTorch and against minicons.

    python -m benchmarks.pairs [scoring] [sweep] [minicons] [--data FOLDER]

FOLDER holds pairs/lakretz/nounpp.txt, pairs/blimp/*.jsonl and published/gulordava_vocab.txt. The
LSTM has random weights. Its baselines are timed on a sample of the work, and multiplied up.
"""

import argparse
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

import lm_dynamics
from benchmarks.__main__ import row
from benchmarks.timescale_map import DATA, random_model, timed
from lm_dynamics.analyses.effects.sweep import SweptPairs, sweep
from lm_dynamics.cli.process import speed_up_process
from lm_dynamics.models.arithmetic import describe_device
from lm_dynamics.models.contrasts import margins
from lm_dynamics.models.pairs import PairSet
from lm_dynamics.models.units import holding
from lm_dynamics.text.pairs import read_pairs

WIDTH = 650
TRANSFORMER = "distilbert/distilgpt2"
BATCH_SIZES = (16, 32, 64, 96, 192)  # the last is all the sentences


def some(path, step):
    return [pair._asdict() for pair in read_pairs(path)[::step]]


def agree(scores, expected):
    difference = float(np.abs(np.asarray(scores) - np.asarray(expected)).max())
    print(f"  the scores differ by at most {difference:.1e}")
    if not difference <= 1e-4:
        raise AssertionError("the baseline computes something else")


@torch.no_grad()
def one_sentence(network, ids):
    x = network.embedding(ids[:-1, None])
    for cell in network.cells:
        x = cell.rnn(x)[0]
    return float(network.decoder(x[:, 0]).log_softmax(1).gather(1, ids[1:, None]).sum())


@torch.no_grad()
def one_unit(network, ids, layer, unit):
    """All sentences side by side, a token at a time. ids: (time, sentences)."""
    states, total = [(torch.zeros(ids.shape[1], WIDTH),) * 2] * len(network.cells), 0
    for read, target in pairwise(ids):
        x = network.embedding(read)
        for number, cell in enumerate(network.cells):
            x, _ = states[number] = torch.lstm_cell(x, states[number], *cell.rnn.all_weights[0])
            if number == layer:
                x[:, unit] = 0
        total -= nn.functional.cross_entropy(network.decoder(x), target, reduction="none")
    return total


def scoring(data):
    model = random_model(data, WIDTH)
    sets = {
        "nounpp": some(data / "pairs" / "lakretz" / "nounpp.txt", 1),
        "a BLiMP paradigm": some(data / "pairs" / "blimp" / "anaphor_number_agreement.jsonl", 1),
        "BLiMP, every 12th pair": some(data / "pairs" / "blimp", 12),
    }
    for name, pairs in sets.items():
        scores, ours = timed(lambda pairs=pairs: lm_dynamics.minimal_pairs(model, pairs))
        scored = PairSet.read(pairs, model).scored
        step = len(scored) // 40
        rows = [torch.from_numpy(ids) for pair in scored[::step] for ids in pair.rows]
        expected, seconds = timed(lambda rows=rows: [one_sentence(model.network, r) for r in rows])
        row(f"{name}, {len(scored):,} pairs", ours, seconds * 2 * len(scored) / len(rows), "10x")
        agree(scores[["good", "bad"]].dropna().to_numpy()[::step].ravel(), expected)


def unit_sweep(data):
    model = random_model(data, WIDTH)
    network, pairs = model.network, PairSet.read(data / "pairs" / "lakretz" / "nounpp.txt", model)
    sample = SweptPairs.of(pairs.scored, np.random.default_rng(0)).first(150)
    sites = [site for site in network.outputs if site.layer >= 0]
    units = {network.space(site): list(range(WIDTH)) for site in sites}
    table, ours = timed(lambda: sweep(network, sample, units, holding, 0.1, clear=()))
    ids = torch.from_numpy(np.array(sample.rows)).flatten(0, 1).T
    expected, seconds = timed(lambda: [one_unit(network, ids, site.layer, 7) for site in sites])
    row(f"{2 * WIDTH:,} units on {len(sample.rows)} pairs", ours, seconds * WIDTH, "30x")
    intact = margins(network, sample.rows).mean()
    scores = table.query("unit == 7").groupby("layer")["margin_change"].mean() + intact
    agree(scores, [float((each[::2] - each[1::2]).mean()) for each in expected])


def minicons(data):
    if not find_spec("minicons"):
        print("minicons is not installed, so it was not compared")
        return
    from minicons.scorer import IncrementalLMScorer

    model, theirs = lm_dynamics.load(f"hf:{TRANSFORMER}"), IncrementalLMScorer(TRANSFORMER)
    pairs = some(data / "pairs" / "blimp", 125)
    sentences = [pair[side] for pair in pairs for side in ("good", "bad")]

    def in_batches(size):
        batches = (sentences[n : n + size] for n in range(0, len(sentences), size))
        summed = {"reduction": lambda x: x.sum(0).item(), "bos_token": True}
        return [score for batch in batches for score in theirs.sequence_score(batch, **summed)]

    scores, ours = timed(lambda: lm_dynamics.minimal_pairs(model, pairs))
    by_size = {size: timed(lambda size=size: in_batches(size)) for size in BATCH_SIZES}
    print("minicons:", ", ".join(f"{each[1]:.1f} s by {size}" for size, each in by_size.items()))
    size = min(by_size, key=lambda size: by_size[size][1])
    row(f"distilgpt2, {len(pairs)} pairs; minicons by {size}", ours, by_size[size][1], "1x")
    agree(scores[["good", "bad"]].to_numpy().ravel(), by_size[size][0])
    tokens = theirs.token_score(sentences[:32], surprisal=True, base_two=True, bos_token=True)
    bits = []
    for each in tokens:
        starts = [n for n, (token, _) in enumerate(each) if n == 1 or token.startswith("Ġ")]
        bits += np.add.reduceat([value for _, value in each], starts).tolist()
    agree(model.surprisal(sentences[:32], boundary=False)["surprisal"], bits)


if __name__ == "__main__":
    benchmarks = {"scoring": scoring, "sweep": unit_sweep, "minicons": minicons}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(benchmarks)}")
    parser.add_argument("--data", type=Path, default=DATA)
    options = parser.parse_args()
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(benchmarks)}")
    speed_up_process()  # as the commands do; the baselines get it too
    print(describe_device(torch.device("cpu")), flush=True)
    for name in options.names or benchmarks:
        benchmarks[name](options.data)
