import math
from pathlib import Path

import numpy as np
import pytest

import lm_dynamics
from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.core.errors import SettingError


def test_paths_and_numpy_values_mean_the_same_as_plain_ones():
    given = ProbeSettings(steps=np.arange(3), rank=np.int64(4), labels={"ner": Path("ner.tsv")})
    assert given == ProbeSettings(steps=[0, 1, 2], rank=4, labels={"ner": "ner.tsv"})


@pytest.mark.parametrize("value", [math.inf, math.nan, np.float32("nan")])
def test_infinity_and_nan_are_refused_rather_than_read_as_the_default(
    make_model, toy_text, tmp_path, value
):
    model = make_model()
    with pytest.raises(SettingError, match=rf"analysis\.z={value} cannot be used"):
        lm_dynamics.analyze(model, toy_text, z=value)
    with pytest.raises(SettingError, match=rf"probes\.words={value} cannot be used"):
        lm_dynamics.Recorder(model.network, toy_text, model.vocabulary, tmp_path, words=value)


def test_an_infinite_argument_reaches_a_users_probe_and_the_saved_settings(
    make_model, toy_text, tmp_path, monkeypatch
):
    monkeypatch.setattr("lm_dynamics.api.reports.write_report", lambda folder: None)
    (tmp_path / "own.py").write_text(
        "def probe(model, probe_set, limit):\n    return {'metric': 'min', 'value': min(3, limit)}"
    )
    custom = [{"_target_": f"{tmp_path}/own.py:probe", "limit": math.inf}]
    model, out = make_model(), tmp_path / "run"
    small = {"taggers": [], "concentration_tokens": 500, "max_steps": math.inf}
    given = model.network, toy_text, model.vocabulary, out
    lm_dynamics.Recorder(*given, custom=custom, **small).close()
    results = lm_dynamics.Results.read(out)
    assert list(results.metrics.query("metric == 'min'").value) == [3]
    assert results.config["probes"]["custom"] == custom
    assert ProbeSettings(custom=custom).model_dump(mode="json")["custom"] == custom
