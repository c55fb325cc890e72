"""The other conditions, each mapped as the main one is and compared with it unit by unit."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from lm_dynamics.analysis.calibration import Calibration, calibrate
from lm_dynamics.analysis.curves import curve_arrays, measure_curves
from lm_dynamics.analysis.mapping import NetworkMap
from lm_dynamics.analysis.material import SECOND_TEXT, Material
from lm_dynamics.analysis.plan import Plan
from lm_dynamics.analysis.timescales import MEASURES, fit_units, layer_rows, with_intervals
from lm_dynamics.analysis.trials import Trial
from lm_dynamics.measures.statistics import correlate
from lm_dynamics.models.network import Network
from lm_dynamics.store.tables import Tables


def run_conditions(main: NetworkMap, material: Material, plan: Plan) -> Tables:
    """conditions.csv and layers.csv; with a second condition, also its curves and comparison."""
    fits, layers = {material.condition: main.fits}, {material.condition: main.layers}
    arrays = {}
    for name, calibration, trials in _others(main.calibration, material, plan):
        curves = measure_curves(calibration, trials, plan.onset)
        fits[name] = with_intervals(fit_units(curves, plan), curves, plan)
        layers[name] = layer_rows(fits[name], curves, plan)
        arrays.update(curve_arrays(curves, prefix=f"{name}_"))
    tables: Tables = {"conditions.csv": _stacked(fits), "layers.csv": _stacked(layers)}
    if arrays:
        tables["condition_curves.npz"] = arrays
        tables["condition_comparison.csv"] = pd.DataFrame(_comparisons(fits))
    return tables


def compare_maps(units: pd.DataFrame, reference: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """For each layer and measure, how alike two maps of one architecture are."""
    for layer, part in units.groupby("layer"):
        for measure in MEASURES:
            both = pd.DataFrame({"own": part[measure], "other": reference[measure]}).dropna()
            yield {
                "layer": layer,
                "measure": measure,
                **correlate(both["own"], both["other"])._asdict(),
                "mean": both["own"].mean(),
                "reference_mean": both["other"].mean(),
            }


def _others(
    main: Calibration, material: Material, plan: Plan
) -> Iterator[tuple[str, Calibration, list[Trial]]]:
    network = main.network
    for text in material.others:
        same = text.sample is material.sample
        calibration = main if same else calibrate(network, text.sample, plan.state)
        yield from ((name, calibration, trials) for name, trials in text.trials.items())
    if plan.settings.untrained:
        null = Network.untrained(network.architecture, plan.untrained_seed).to(network.device)
        yield "untrained", calibrate(null, material.sample, plan.state), material.main.trials


def _stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["condition"]).reset_index(0).reset_index(drop=True)


def _comparisons(fits: Mapping[str, pd.DataFrame]) -> Iterator[dict[str, Any]]:
    main, *others = fits
    pairs = [(name, main) for name in others]
    pairs += [(name, SECOND_TEXT) for name in others if name.startswith(f"{SECOND_TEXT}_")]
    for name, reference in pairs:
        for row in compare_maps(fits[name], fits[reference]):
            yield {"condition": name, "reference": reference, **row}
