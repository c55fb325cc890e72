"""The map of timescales, in sentences and in a table."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from lm_dynamics.report.sections import Listing
from lm_dynamics.report.wording import (
    count,
    counted,
    known,
    layer_name,
    listed,
    number,
    percent,
    signed,
)
from lm_dynamics.store.results import Results

_RELIABLE = 0.7  # a split-half r below this is flagged


def main_layers(results: Results) -> list[dict[Any, Any]]:
    """The main condition's rows of layers.csv."""
    return results.rows("layers.csv", condition=results.fact("condition")).to_dict("records")


def studied_row(results: Results, condition: str | None = None) -> dict[Any, Any]:
    """The studied layer's row of layers.csv, by default in the main condition."""
    condition = condition or results.fact("condition")
    return results.row("layers.csv", condition=condition, layer=results.studied_layer)


def findings(results: Results) -> list[str]:
    if not (layer := studied_row(results)):
        return []
    sentences = [_shares(results, layer), _layers(results), _reliability(layer), _gates(results)]
    return [sentence for sentence in sentences if sentence]


def _shares(results: Results, layer: dict[str, Any]) -> str:
    name = layer_name(layer["layer"])
    if not layer["counted"]:
        return f"None of the {count(layer['units'])} units of {name} has a timescale."
    sentence = (
        f"In {name}, {percent(layer['share_short'])} of units have a timescale under "
        f"{results.fact('short_below')} {results.token_name} and {percent(layer['share_long'])} "
        f"one of {results.fact('long_from')} or more ({count(layer['counted'])} of "
        f"{count(layer['units'])} units counted, {counted(layer['trials'], 'trial')})."
    )
    if (null := studied_row(results, "untrained")) and null["counted"]:
        sentence += (
            f" An untrained model of the same shape gives {percent(null['share_short'])} and "
            f"{percent(null['share_long'])}."
        )
    if slower := layer["slower_than_window"]:
        sentence += (
            f" In {counted(slower, 'unit')}, over half of the context's effect outlasts the window."
        )
    return sentence


def _layers(results: Results) -> str:
    layers = [row for row in main_layers(results) if known(row["onset_r_low"], row["onset_r_high"])]
    if len(layers) < 2:
        return ""
    if all(upper["onset_r_high"] < lower["onset_r_low"] for lower, upper in pairwise(layers)):
        opening = "Higher layers depend more on context"
    elif all(upper["onset_r_low"] > lower["onset_r_high"] for lower, upper in pairwise(layers)):
        opening = "Higher layers depend less on context"
    else:
        opening = "The layers are in no clear order of dependence on context"
    values = listed(f"{number(row['onset_r'])} in {layer_name(row['layer'])}" for row in layers)
    sentence = (
        f"{opening}: at the first shared token, the states after the true and a random context "
        f"correlate at {values}"
    )
    null = results.rows("layers.csv", "onset_r", condition="untrained")
    if len(null) == len(layers):
        same = (np.diff(null["onset_r"]) * np.diff([row["onset_r"] for row in layers]) > 0).all()
        remark = "shows the same order, with" if same else "gives"
        sentence += f". An untrained model {remark} {listed(map(number, null['onset_r']))}"
    return sentence + "."


def _reliability(layer: dict[str, Any]) -> str:
    half_time, area = layer["reliability_half_time"], layer["reliability_area"]
    if not known(half_time, area):
        return ""
    doubt = " Single units' half-times are therefore noisy: raise analysis.trials."
    return (
        f"Two halves of the trials give maps that agree at r = {signed(half_time)} in half-time "
        f"and {signed(area)} in area.{doubt if half_time < _RELIABLE else ''}"
    )


def _gates(results: Results) -> str:
    where = {"layer": results.studied_layer, "x": "gate_timescale"}
    agreements = [
        f"{signed(row['spearman'])} with the measured {y} ({counted(int(row['n']), 'unit')})"
        for y in ("timescale", "area")
        if (row := results.row("correlations.csv", "spearman", y=y, **where))
    ]
    if not agreements:
        return ""
    return f"The timescale read from the gates has a rank correlation of {listed(agreements)}."


def layer_table(results: Results) -> Listing:
    rows = [
        {
            "layer": str(row["layer"]),
            "units": count(row["units"]),
            "fitted": count(row["fitted"]),
            "slower than the window": count(row["slower_than_window"]),
            "short": percent(row["share_short"]),
            "long": percent(row["share_long"]),
            "median half-time": number(row["median_half_time"]),
            "mean area": number(row["mean_area"]),
            "median R²": number(row["median_r_squared"]),
            "split-half r": signed(row["reliability_half_time"]),
        }
        for row in main_layers(results)
    ]
    return Listing("Each layer's map", pd.DataFrame(rows))
