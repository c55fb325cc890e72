"""Numbers and names as figures and sentences show them."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import pandas as pd

from lm_dynamics.core.metrics import EMBEDDING

MISSING = "–"
LONGEST_CELL = 200


def known(*values: Any) -> bool:
    """Whether none of the values is None or NaN."""
    return all(pd.notna(value) for value in values)


def number(value: Any, form: str = "z.2f") -> str:
    return format(value, form).replace("-", "−") if known(value) else MISSING


def signed(value: Any) -> str:
    return number(value, "+z.2f")


def count(value: Any) -> str:
    return number(value, ",.0f")


def percent(share: Any) -> str:
    return number(share, ".1%" if known(share) and 0 < share < 0.01 else ".0%")


def figures(value: Any) -> str:
    """Three significant figures, for a quantity of any size."""
    return count(value) if known(value) and abs(value) >= 100 else number(value, ".3g")


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.2g}"


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def listed(items: Iterable[Any]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def shortened(cell: str) -> str:
    return cell if len(cell) <= LONGEST_CELL else cell[:LONGEST_CELL] + "…"


def layer_name(layer: int) -> str:
    return "embedding" if layer == EMBEDDING else f"layer {int(layer)}"


def layer_ranges(layers: list[int]) -> str:
    """Such as `layers 0, 1 and 4 to 9`."""
    parts: list[object] = []
    for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0]):
        some = [layer for _, layer in run]
        parts += [f"{some[0]} to {some[-1]}"] if len(some) > 2 else some
    return f"layer{'s' * (len(layers) > 1)} {listed(parts)}"


def condition_name(condition: str) -> str:
    base = condition.removeprefix("second_text_")
    return base.replace("_", " ") + " (second text)" * (base != condition)


def correlation(row: dict[str, Any]) -> str:
    """A row of correlations.csv or condition_comparison.csv."""
    parts = [f"r = {signed(row['r'])}"]
    if known(row.get("ci_low"), row.get("ci_high")):
        parts.append(f"95% interval {signed(row['ci_low'])} to {signed(row['ci_high'])}")
    return ", ".join([*parts, counted(int(row["n"]), "unit")])
