import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from lm_dynamics import Results
from lm_dynamics.analyses import AnalysisSettings
from lm_dynamics.core.errors import SettingError, collected_warnings
from lm_dynamics.core.tables import write_table, write_tables
from lm_dynamics.measures.logistic import fit_timescales
from lm_dynamics.models.recurrent.network import RecurrentNetwork
from lm_dynamics.pipeline.conditions import shuffled_trials
from lm_dynamics.pipeline.plan import make_plan
from lm_dynamics.pipeline.trials import Trial

ROOT = Path(__file__).parents[2]
EVERYTHING = {"connectivity": True, "untrained": True, "resamples": 5, "function": None}


@pytest.fixture(scope="module")
def full(analyse, lively, toy_text, tmp_path_factory):
    model, stimuli = lively(widths=(12, 24)), tmp_path_factory.mktemp("full") / "stimuli.jsonl"
    write_table(stimuli, analyse(model)["stimuli.jsonl"])
    return analyse(
        model,
        conditions=["position", "sentence", "shuffled"],
        compare_text=str(toy_text / "story-09.txt"),
        stimuli=str(stimuli),
        z=1.7,
        **EVERYTHING,
    )


def test_every_condition_is_mapped_and_compared_with_the_main_one(full):
    extra = ["position", "sentence", "shuffled"]
    second = ["second_text", *(f"second_text_{name}" for name in extra)]
    names = ["conjunction", *extra, "stimuli", *second, "untrained"]
    assert full["summary.json"]["conditions"] == names
    maps = dict(list(full["conditions.csv"].groupby("condition")))
    assert {name: len(rows) for name, rows in maps.items()} == dict.fromkeys(names, 36)
    comparison = full["condition_comparison.csv"].query("layer == 1 and measure == 'area'")
    assert comparison.query("reference == 'conjunction'").condition.tolist() == names[1:]
    for row in comparison.itertuples():
        own, reference = (maps[name].area[12:] for name in (row.condition, row.reference))
        assert row.r == pytest.approx(np.corrcoef(own, reference)[0, 1])
        assert (row.r == pytest.approx(1)) == (row.condition == "stimuli")


def test_the_saved_curves_give_the_saved_timescales(full, tmp_path):
    write_tables(tmp_path, full)
    saved = Results.read(tmp_path)
    again = fit_timescales(saved["curves.npz"]["difference_1"], onset=10)
    units = saved["units.csv"].query("layer == 1").reset_index()
    assert again.half_time.notna().mean() > 0.9
    pd.testing.assert_frame_equal(units[again.columns], again, check_dtype=False)
    assert saved["summary.json"] == full["summary.json"]


def test_every_file_column_and_summary_key_is_documented(full):
    pages = [
        (ROOT / "docs" / name).read_text()
        for name in ("analysis-outputs.md", "function.md", "tables.md")
    ]
    page = "\n".join(pages)
    written = re.findall("`(.*?)`", page) + re.findall(r"^#+ (\S+)$", page, re.MULTILINE)
    summary = full["summary.json"]
    names = {*full, *summary, *summary["seconds"]}
    names |= {f"{part}.{key}" for part in ("connectivity", "trials") for key in summary[part]}
    names |= {c for table in full.values() if isinstance(table, pd.DataFrame) for c in table}
    assert names - set(re.findall(r"[\w.]*\w", " ".join(written))) == set()


def test_a_shuffled_context_has_the_true_contexts_tokens(make_model, small):
    trial = Trial(tuple(range(12)), (1, 2), ())
    (shuffled,) = shuffled_trials([trial], make_plan(make_model(), small(), 0))
    assert len({trial.context, *shuffled.random_contexts}) == 4
    assert {tuple(sorted(context)) for context in shuffled.random_contexts} == {trial.context}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("cell", "widths", "level"),
    [("gru", (6, 20), "char"), ("rnn_relu", (9, 4, 16), "word"), ("lstm", (1,), "word")],
)
def test_any_model_gets_one_row_a_unit_and_no_global_state_changes(
    analyse, make_model, cell, widths, level
):
    model = make_model(cell, widths, level)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    units = analyse(model, **EVERYTHING)["units.csv"]
    expected = [[layer, unit] for layer, width in enumerate(widths) for unit in range(width)]
    assert units[["layer", "unit"]].values.tolist() == expected
    assert (units.timescale.isna() == (units.excluded != "")).all()
    is_mapped = (units.layer == len(widths) - 1) & (units.excluded != "dead")
    assert (units.map_x.notna() == is_mapped).all()
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()  # noqa: NPY002


def test_the_main_map_does_not_depend_on_what_else_is_run(analyse, lively, full):
    alone = analyse(lively(widths=(12, 24)), resamples=5)["units.csv"]
    columns = ["half_time", "ci_low", "ci_high", "area"]
    assert alone[columns].notna().all(axis=1).mean() > 0.9
    pd.testing.assert_frame_equal(alone[columns], full["units.csv"][columns])
    assert list(alone) == list(full["units.csv"])


def test_a_model_with_no_decoder_is_mapped_but_not_ablated(analyse, make_model):
    model, settings = make_model(), {"ablate": [1], "max_perplexity": 9, "function": None}
    shape = replace(model.network.architecture, decoder=False, embedding_size=None)
    tables = analyse(replace(model, network=RecurrentNetwork.from_seed(shape, 0)), **settings)
    assert tables["units.csv"].half_time.notna().any()
    assert "ablation.csv" not in tables
    assert set(tables["summary.json"]["left_out"]) == {"ablation", "pairs", "context"}


def test_a_further_condition_with_too_few_trials_is_skipped_with_its_counts(analyse, make_model):
    with collected_warnings() as found:
        tables = analyse(make_model(), conditions="position", split_after=200)
    assert tables["summary.json"]["conditions"] == ["conjunction"]
    assert "0 that can be split after word 200 (analysis.split_after)" in found[0]


@pytest.mark.parametrize(
    "settings",
    [{"ablate": [8]}, {"layer": 2}, {"site": "cell"}, {"condition": "stimuli"}, {"trials": 9}],
)
def test_a_setting_that_cannot_be_met_is_refused_by_name(analyse, make_model, settings):
    with pytest.raises(SettingError, match=f"analysis.{next(iter(settings))}"):
        analyse(make_model("gru"), **settings)


@pytest.mark.parametrize("preset", ["paper", "full", "timescales", "none"])
def test_a_preset_holds_only_what_differs_from_the_defaults(preset):
    values = yaml.safe_load((ROOT / "conf" / "analysis" / f"{preset}.yaml").read_text())
    assert set(AnalysisSettings(**values).model_dump(exclude_defaults=True)) == set(values)


@pytest.mark.gpu
@pytest.mark.slow
def test_cuda_gives_the_numbers_of_the_cpu(analyse, lively):
    model, settings = lively(), {"ablate": [1], "layer": 0, "max_perplexity": 1e6, **EVERYTHING}
    cpu = analyse(model, **settings)
    model.network.cuda()
    cuda = analyse(model, **settings)
    for name, array in cpu["curves.npz"].items():
        assert cuda["curves.npz"][name] == pytest.approx(array, abs=1e-4)
    named = [t["ablation.csv"].query("group == 'named'").delta_p.tolist() for t in (cpu, cuda)]
    assert named[1] == pytest.approx(named[0], abs=1e-6)
