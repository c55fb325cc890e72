"""How often a unit's 95% interval holds the half-time that a very large sample gives.

    python benchmarks/coverage.py CHECKPOINT TEXT [--repeats 50] [--trials 100]

Every usable sentence of TEXT is one trial, and the map of them all is the truth. Each repeat draws
trials from these with replacement, as a study draws its own, and builds intervals from those alone.
"""

import argparse
import json

import numpy as np

from lm_dynamics.analyses import AnalysisSettings
from lm_dynamics.analyses.timescales.curves import Curves, calibrate, measure_curves
from lm_dynamics.analyses.timescales.fits import fit_units, with_intervals
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.pipeline.material import Material, Training
from lm_dynamics.pipeline.plan import make_plan
from lm_dynamics.text.reading import read_text

BANDS = {"all": (0, np.inf), "under 1": (0, 1), "1 to 7": (1, 7), "7 or more": (7, np.inf)}


def run(checkpoint, text, repeats=50, trials=100):
    """Coverage by band of the true half-time, with its standard error over repeats."""
    model = load(checkpoint)
    plan = make_plan(model, AnalysisSettings(trials=None), seed=0)
    material = Material(read_text(text, model.tokenizer), Training(model), plan)
    calibration = calibrate(model.network, material.text, plan.state)
    population = measure_curves(calibration, material.conditions.main.trials, plan.onset)
    truth, size = fit_units(population, plan)["half_time"], len(material.conditions.main.trials)
    covered = []
    for drawn in np.random.default_rng(0).integers(size, size=(repeats, trials)):
        curves = [Curves(c.difference[drawn], c.correlation[drawn]) for c in population]
        units = with_intervals(fit_units(curves, plan), curves, plan)
        inside = truth.between(units["ci_low"], units["ci_high"])
        covered.append(np.where(units["ci_low"].notna(), inside, np.nan))
    summary = {"model": repr(model), "population": size, "trials": trials, "repeats": repeats}
    for name, (low, high) in BANDS.items():
        if (band := truth.between(low, high, inclusive="left")).any():
            shares = np.nanmean(np.array(covered)[:, band], axis=1)
            error = shares.std(ddof=1) / np.sqrt(repeats)
            summary[name] = {"units": int(band.sum()), "coverage": shares.mean(), "error": error}
    return summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("text")
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--trials", type=int, default=100)
    print(json.dumps(run(**vars(parser.parse_args())), indent=2))
