"""The contract that built-in probes and users' probes keep, and the checks on what they return."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any, Protocol

import pandas as pd

from lm_dynamics.core.errors import DataError, SettingError
from lm_dynamics.core.metrics import EMBEDDING, Row
from lm_dynamics.core.outputs import WORDS
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.probes.probe_set import ProbeSet
from lm_dynamics.pipeline.user_code import users_code

Rows = Iterable[Row | Mapping[str, Any] | pd.DataFrame]
_FIELDS = [field.name for field in dataclasses.fields(Row)]
_FORM = (
    "A probe returns or yields rows such as Row('sparsity', 0.3, layer=1), or dicts with the keys "
    "metric and value, and optionally layer, group and control."
)


class Probe(Protocol):
    """A function or object that measures a model on the probe set and returns rows of metrics.csv.

    A row is a `Row`, or a dict with its fields. A row whose value is NaN is left out. Among its
    rows, one probe of a run may give a DataFrame: this step's lines of probes/words.jsonl.

    >>> def sparsity(model, probe_set, threshold=0.05):
    ...     for layer, states in probe_set.states(model).items():
    ...         yield Row("sparsity", (states.abs() < threshold).float().mean(), layer)
    """

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> Rows: ...


class CustomProbe:
    """A user's probe. It gets a copy of the model, and random streams that restart at `seed`."""

    def __init__(self, probe: Probe, seed: int) -> None:
        named = probe.func if isinstance(probe, functools.partial) else probe
        name: str = getattr(named, "__name__", type(named).__name__)
        if inspect.isclass(probe):
            raise SettingError(f"the probe {name} is a class. Pass an instance: {name}().")
        try:
            inspect.signature(probe).bind("model", "probe_set")
        except (TypeError, ValueError) as error:
            raise SettingError(
                f"the probe {name} cannot be called as {name}(model, probe_set): "
                f"{error}.\nAny further arguments need a default, or a value beside its _target_."
            ) from None
        self.name, self._probe, self._seed = name, probe, seed

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> Rows:
        with users_code(f"probe {self.name}", model, self._seed) as copied:
            returned = self._probe(copied, probe_set)
            # A generator runs only now.
            return list(returned) if isinstance(returned, Iterator) else returned


def checked_rows(returned: object, probe: str) -> list[Row | pd.DataFrame]:
    """What the probe named `probe` returned, as rows of plain Python values."""
    if isinstance(returned, Row | Mapping):
        returned = [returned]
    if not isinstance(returned, list | tuple | Iterator):
        raise SettingError(f"the probe {probe} returned {returned!r:.80}, not rows.\n{_FORM}")
    rows: list[Row | pd.DataFrame] = []
    for item in returned:
        try:
            rows.append(_checked(item))
        except (ValueError, DataError) as error:
            cause = str(error).partition(".\n")[0]
            raise SettingError(
                f"the probe {probe} gave the row {item!r:.120}, but {cause}.\n{_FORM}"
            ) from None
    return [row for row in rows if not (isinstance(row, Row) and math.isnan(row.value))]


def _checked(item: object) -> Row | pd.DataFrame:
    if isinstance(item, pd.DataFrame):
        WORDS.conform(item.assign(step=0))
        return item
    if isinstance(item, Mapping):
        if unknown := [key for key in item if key not in _FIELDS]:
            raise ValueError(f"a row has no field {unknown[0]!r}")
        if missing := [key for key in ("metric", "value") if key not in item]:
            raise ValueError(f"it has no {missing[0]}")
        item = Row(**item)
    if not isinstance(item, Row):
        raise ValueError("that is neither a Row nor a dict")
    value, layer = _plain(item.value), _plain(item.layer)
    if not all(isinstance(text, str) for text in (item.metric, item.group, item.control)):
        raise ValueError("metric, group and control must be strings")
    if not item.metric.strip():
        raise ValueError("its metric has no name")
    if not isinstance(value, Real):
        raise ValueError("its value is not one number")
    if layer is not None and not (isinstance(layer, Integral) and int(layer) >= EMBEDDING):
        raise ValueError("a layer is a whole number from 0, -1 for the embedding, or None")
    layer = None if layer is None else int(layer)
    return Row(item.metric, float(value), layer, item.group, item.control)


def _plain(value: Any) -> Any:
    """A tensor or array of one element, as a Python number."""
    return value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
