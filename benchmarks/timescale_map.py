"""Curves and fits at the paper's size, against one token a call and `curve_fit` for each unit.

    python benchmarks/timescale_map.py [--width 650] [--trials 77]

The model has random weights and Gulordava et al.'s 50,001 words; the text is Anna Karenina.
The baseline is timed on one trial and a sample of units, and multiplied up.
"""

import argparse
import json
import warnings
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import curve_fit

from lm_dynamics.analyses import AnalysisSettings
from lm_dynamics.analyses.timescales.curves import calibrate, measure_curves
from lm_dynamics.analyses.timescales.fits import fit_units
from lm_dynamics.cli.process import speed_up_process
from lm_dynamics.models.arithmetic import linear, measuring
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.pipeline.material import Material, Training
from lm_dynamics.pipeline.plan import make_plan
from lm_dynamics.text.reading import read_text
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
NOVEL = "anna_karenina.txt"
SAMPLED_UNITS = 100


def random_model(data, width):
    speed_up_process()  # as analyze.py does; the baseline gets it too
    words = (data / "published" / "gulordava_vocab.txt").read_text("utf-8").rstrip("\n").split("\n")
    shape = Architecture("lstm", len(words), width, (width, width))
    network = RecurrentNetwork.from_seed(shape, seed=0)
    return LanguageModel(network, Vocabulary(words), Tokenizer(eos="sentence", style="gulordava"))


@torch.no_grad()
def cell_states(network, start, ids):
    """One token a call, with the decoder at every step: (tokens, units of all layers)."""
    states, rows = list(start), []
    for token in ids:
        x = network.embedding(torch.tensor([token], device=network.device))
        for layer, cell in enumerate(network.cells):
            states[layer] = torch.lstm_cell(x, states[layer], *cell.rnn.all_weights[0])
            x = states[layer][0]
        F.log_softmax(network.decoder(x), dim=1)
        rows.append(torch.cat([state[1][0] for state in states]).cpu().numpy())
    return np.array(rows)


def slow_curve(calibration, start, trial, positions):
    """One trial's mean difference: (units of all layers, positions)."""
    intact, *others = (
        cell_states(calibration.network, start, context + trial.shared)[-positions:]
        for context in (trial.context, *trial.random_contexts)
    )
    deviation = torch.cat([*calibration.deviation.values()]).cpu().numpy()
    return (np.abs(np.array(others) - intact).mean(0) / deviation).T


def slow_fits(curves, x):
    def logistic(x, top, k, x0, bottom):
        return (top - bottom) / (1 + np.exp(-k * (x - x0))) + bottom

    for curve in curves:
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
            curve_fit(logistic, x, curve, maxfev=5000)


def tokens_in(trials):
    return sum(len(c) + len(t.shared) for t in trials for c in (t.context, *t.random_contexts))


def timed(work):
    start = perf_counter()
    return work(), perf_counter() - start


@torch.no_grad()
def matrix_rate(size=2048):
    """Operations a second in a large product, by the faster of torch's two CPU libraries."""
    x, weight = torch.randn(2, size, size)
    products = [lambda: x @ weight.T, lambda: linear(x, weight)]
    return 2 * size**3 / min(np.median([timed(p)[1] for _ in range(9)]) for p in products)


def operations(trials, width):
    """Of the products that no method can avoid. A context is read once however often it is used,
    and the first layer's input is projected once for each word."""
    contexts = {c for t in trials for c in (t.context, *t.random_contexts)}
    shared = sum(len(t.shared) * (1 + len(t.random_contexts)) for t in trials)
    return (sum(map(len, contexts)) + shared) * 3 * 2 * 4 * width**2


class TimedMap:
    """A model's curves on a text and their fits, with the seconds that each took."""

    def __init__(self, model, text, **settings):
        self.plan = plan = make_plan(model, AnalysisSettings(**settings), seed=0)
        material = Material(read_text(text, model.tokenizer), Training(model), plan)
        self.calibration = scale = calibrate(model.network, material.text, plan.state)
        self.trials = material.conditions.main.trials
        self.curves, self.reading = timed(lambda: measure_curves(scale, self.trials, plan.onset))
        _, self.fitting = timed(lambda: fit_units(self.curves, plan))
        self.seconds = self.reading + self.fitting

    def against(self, baseline, errors, tolerance, rate):
        """Seconds of ours and of the baseline, their ratio, and how far their curves differ."""
        if not (difference := float(np.abs(errors).max())) <= tolerance:
            raise AssertionError(f"the curves differ from the baseline's by {difference:.1e}")
        return {
            "seconds": self.seconds,
            "fit_seconds": self.fitting,
            "baseline_seconds": baseline,
            "ratio": baseline / self.seconds,
            "gigaflops": rate / 1e9,
            "largest_difference": difference,
            "threads": torch.get_num_threads(),
        }


def with_share_of_matrix_rate(race):
    before, timings = matrix_rate(), race()
    peak = (before + matrix_rate()) / 2
    return timings | {"share_of_matrix_rate": 1e9 * timings["gigaflops"] / peak}


def race(model, text, **settings):
    """On the device that the model is on."""
    ours, network = TimedMap(model, text, **settings), model.network
    with measuring(network):
        start = network(torch.tensor(ours.calibration.warmup, device=network.device)[:, None])[1]
    width = network.widths[0]
    x, first = np.arange(-ours.plan.onset, ours.plan.shared), ours.trials[0]
    curves = np.concatenate([layer.difference for layer in ours.curves], axis=1)
    slow, reading = timed(lambda: slow_curve(ours.calibration, start, first, len(x)))
    some = curves.mean(0)[:: max(1, 2 * width // SAMPLED_UNITS)]
    _, fitting = timed(lambda: slow_fits(some, x))
    baseline = reading * tokens_in(ours.trials) / tokens_in([first])
    baseline += fitting * 2 * width / len(some)
    rate = operations(ours.trials, width) / ours.seconds
    return ours.against(baseline, curves[0] - slow, 1e-4, rate)


def run(data=DATA, width=650, trials=77):
    model = random_model(data, width)
    return with_share_of_matrix_rate(lambda: race(model, data / NOVEL, trials=trials))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--width", type=int, default=650)
    parser.add_argument("--trials", type=int, default=77)
    print(json.dumps(run(**vars(parser.parse_args())), indent=2))
