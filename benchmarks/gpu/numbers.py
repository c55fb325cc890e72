"""Whether two analyses of the same weights agree to within float32's rounding.

Only numbers that rounding cannot move far are compared. Fitted curves, verdicts, ranks among groups
and eigenvectors themselves can jump, and the CPU works them out from these numbers on any device.
"""

import re
from typing import NamedTuple

import numpy as np

# An error is |device - CPU| / (1 + |CPU|): the numbers are z-scores, nats, bits and correlations.
SMOOTH = 1e-4  # a thousand roundings of float32, and a fifth of one of TF32
SCALED = 1e-3  # in a unit's deviations, which may be as small as 1e-4 of its layer's values
SENSITIVE = 1e-2  # a share of items or ranks, which moves in steps, or the work of an eigenvector


class Rows(NamedTuple):
    """Some columns of a table, in the rows that `where` selects. `keys` tell its rows apart.

    A column's name also stands for its columns by layer, such as NAME_0.
    """

    file: str
    keys: str
    columns: str
    tolerance: float = SMOOTH
    where: str = ""
    is_chosen: bool = False
    """Whether a verdict decides which rows there are. Then those that both have are compared."""

    def numbers(self, tables):
        if (rows := tables.get(self.file)) is None or not len(rows):
            return {}
        rows = rows.query(self.where) if self.where else rows
        rows = rows.set_index(self.keys.split()).filter(
            regex=rf"^({self.columns.replace(' ', '|')})(_\d+)?$"
        )
        return {
            f"{self.file}: {column} at {key}": value
            for column in rows
            for key, value in rows[column].astype(float).items()
        }


class Arrays(NamedTuple):
    """Those of an .npz file whose names have this pattern."""

    file: str
    names: str
    tolerance: float = SMOOTH
    is_chosen = False

    def numbers(self, tables):
        arrays = tables.get(self.file, {})
        return {f"{self.file}: {n}": x for n, x in arrays.items() if re.search(self.names, n)}


def metrics(names, tolerance=SMOOTH, file="metrics.csv", keys="step metric layer group control"):
    return Rows(file, keys, "value", tolerance, f"metric in {names.split()}")


_UNIT, _CURVES = "step layer unit", "difference|correlation"
_LAYERS = "step layer other_layer metric control"
_CONCENTRATIONS = "gradient_concentration input_gradient_concentration activation_concentration"

COMPARED = {
    "windows": [
        Arrays("unit_windows.npz", "", SCALED),
        Rows("windows.csv", _UNIT, "near far", SCALED),
        Rows("head_windows.csv", _UNIT, "near far gate_timescale", SCALED),
    ],
    "timescales": [
        Arrays("curves.npz", "mean|deviation"),
        Arrays("curves.npz", _CURVES, SCALED),
        Arrays("condition_curves.npz", _CURVES, SCALED),
        Rows("units.csv", "layer unit", "area gate_timescale", SCALED),
    ],
    "context": [
        Rows("effective_context.csv", "step", "loss"),
        Rows("context.csv", "step manipulation distance group", "loss_increase", is_chosen=True),
        Rows("head_gains.csv", "layer unit leader", "held_gain loss_increase", is_chosen=True),
    ],
    "features": [Rows("unit_features.csv", "layer unit feature", "score", SENSITIVE)],
    "directions": [
        Rows("directions.csv", "layer direction", "area near far", SENSITIVE, "direction == 0"),
        Rows("direction_costs.csv", "layer direction", "cost", SENSITIVE, "direction == 0"),
    ],
    "carriers": [
        Rows("carriers.csv", "kind", "gain"),
        Rows("carriers.csv", "kind", "share", SENSITIVE),
    ],
    "pairs": [Rows("pairs.csv", "step task condition", "accuracy", 2 * SENSITIVE)],  # 80 a row
    "effects": [Rows("unit_effects.csv", "layer unit task condition", "margin_change")],
    "connectivity": [Rows("connections.csv", "layer unit direction other gate", "weight z")],
    "ablation": [
        Rows("ablation.csv", "tokens", "delta_p delta_log_p", where="group == 'named'"),
        Rows("ablation_draws.csv", "group tokens kind draw units", "delta_p", is_chosen=True),
    ],
    "over_training": [Rows("over_training.csv", _UNIT, "area", SCALED)],
    "readouts": [metrics("readout_accuracy", SENSITIVE)],
    "similarity": [
        metrics("cka"),
        metrics("fixed_rank_cca", SENSITIVE),
        metrics("cka", file="similarity.csv", keys=_LAYERS),
        metrics("cka", file="self_similarity.csv", keys=_LAYERS),
    ],
    "concentration": [Rows("probes/words.jsonl", "step word", f"surprisal {_CONCENTRATIONS}")],
    "ngrams": [metrics("ngram_correlation")],
    "acquisition": [Rows("acquisition.csv", "word", "least last")],
    "recall": [
        metrics("recall_gain recall_loss"),
        Rows("heads.csv", _UNIT, "previous_token induction"),
    ],
    "reading": [
        Rows("reading_words.csv", "step text position", "surprisal"),
        Rows("reading.csv", "step", "gain"),
    ],
    "suites": [Rows("suite_regions.csv", "step suite item condition region", "surprisal")],
}


def largest_error(analysis, expected, found):
    """Between the CPU's tables and the device's. None if that analysis gave neither any number."""
    if analysis not in COMPARED:
        raise AssertionError(f"nothing of it is compared. List its numbers in {__file__}.")
    errors = [error for part in COMPARED[analysis] for error in _errors(part, expected, found)]
    return max(errors, default=None)


def _errors(part, expected, found):
    cpu, device = part.numbers(expected), part.numbers(found)
    lacking, common = cpu.keys() ^ device.keys(), cpu.keys() & device.keys()
    if lacking and not (part.is_chosen and common):
        raise AssertionError(f"only one device gave {min(lacking)}")
    for name in filter(device.__contains__, cpu):
        a, b = np.asarray(cpu[name], float), np.asarray(device[name], float)
        if a.shape != b.shape or (np.isnan(a) != np.isnan(b)).any():
            raise AssertionError(f"{name} lacks values on only one device")
        if (present := ~np.isnan(a)).any():
            a, b = a[present], b[present]
            worst = (errors := np.abs(a - b) / (1 + np.abs(a))).argmax()
            if not errors[worst] <= part.tolerance:
                raise AssertionError(
                    f"{name} is {b[worst]:.7g}, and {a[worst]:.7g} on the CPU: an error of "
                    f"{errors[worst]:.1e}, where {part.tolerance:.0e} is allowed"
                )
            yield errors[worst]
