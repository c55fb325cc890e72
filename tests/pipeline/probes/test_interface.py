import numpy as np
import pandas as pd
import pytest
import torch

from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.metrics import Row
from lm_dynamics.pipeline.probes.interface import checked_rows


def test_rows_and_dicts_become_plain_rows_and_nan_is_left_out():
    returned = [
        Row("a", torch.tensor(0.5), np.int64(1)),
        {"metric": "b", "value": np.float32(2), "group": "g"},
        Row("c", float("nan")),
    ]
    rows = checked_rows(returned, "mine")
    assert rows == [Row("a", 0.5, 1), Row("b", 2.0, group="g")]
    assert (type(rows[0].value), type(rows[0].layer)) == (float, int)
    assert checked_rows({"metric": "b", "value": 1}, "mine") == [Row("b", 1.0)]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "returned None, not rows"),
        (0.3, "returned 0.3, not rows"),
        ({"sparsity": 0.3}, "no field 'sparsity'"),
        ([{"metric": "a"}], "it has no value"),
        ([("a", 1)], "neither a Row nor a dict"),
        ([pd.DataFrame({"value": [1]})], "words.jsonl lacks the column"),
        ([Row("a", torch.ones(3))], "not one number"),
        ([Row("a", "high")], "not one number"),
        ([Row("", 1)], "no name"),
        ([Row("a", 1, group=3)], "must be strings"),
        ([Row("a", 1, layer="top")], "a layer is a whole number"),
        ([Row("a", 1, layer=-2)], "a layer is a whole number"),
    ],
)
def test_a_bad_row_names_the_probe_and_the_fault(returned, message):
    with pytest.raises(SettingError, match=f"(?s)the probe mine .*{message}"):
        checked_rows(returned, "mine")
