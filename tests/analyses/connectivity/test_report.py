import copy

import numpy as np
import pytest

from lm_dynamics import Results
from lm_dynamics.analyses.connectivity import report
from lm_dynamics.analyses.connectivity.claims import PARTS
from lm_dynamics.analyses.connectivity.report import SECTIONS
from lm_dynamics.core.sections import Lead
from lm_dynamics.report.gains import UNLEARNED
from tests.conftest import drawn
from tests.report.conftest import CORE


def findings(tables):
    return {each.measure: each for each in SECTIONS[0].findings(Results(tables)) if each}


def changed(tables, **entries):
    summary = copy.deepcopy(tables["summary.json"])
    summary["connectivity"] |= entries
    return tables | {"summary.json": summary}


def test_the_planted_core_is_found_beside_that_of_shuffled_weights(learned):
    core, finding = learned["summary.json"]["connectivity"]["core"], findings(learned)["core_k"]
    assert (finding.value, finding.control) == (core["k"], max(core["null_k"]))
    assert finding.units == [(1, unit) for unit in CORE] and finding.lead == Lead.USUAL
    assert "5 controllers (2, 5, 11, 17 and 23)" in finding.sentence
    assert f"k = {finding.value}, against at most {finding.control}" in finding.sentence


@pytest.mark.parametrize(("gain", "clear"), [(0.0, False), (1.0, True)])
def test_roles_and_correlations_are_clear_only_if_the_model_has_learned(mapped, gain, clear):
    central = {"units": [7, 8], "mean_distance": 1, "chance_distance": 2, "p": 0.001}
    tables = changed(mapped, integrators=[7], integrator_test=central)
    tables["summary.json"]["order_gain"] = gain
    tables["correlations.csv"] = mapped["correlations.csv"].assign(r=0.5, p=0.001)
    said = findings(tables)
    assert {measure for measure, finding in said.items() if finding.clear} == (
        {"core_k", "integrators", "projections_timescale_r"} if clear else set()
    )
    assert said["integrators"].units == [(1, 7)]
    assert all((UNLEARNED in said[role].sentence) != clear for role in ("core_k", "integrators"))


def test_a_core_that_does_not_beat_the_shuffles_is_not_clear(learned):
    finding = findings(changed(learned, controllers=[]))["core_k"]
    assert (finding.clear, finding.units, finding.lead) == (False, [], Lead.SPARE)


def test_a_tie_for_most_projections_is_said_and_its_claim_covers_every_tied_unit(mapped):
    (part,) = (part for part in PARTS if part.name == "C6b")
    units = mapped["units.csv"].assign(speed=lambda t: t["unit"].map({1: "long"}).fillna("short"))
    share = mapped["summary.json"]["connectivity"]["layer_timescales"]["share_short"]
    for sources in ([5, 9, 9, 5], [9, 5, 5, 9]):  # whichever of the two targets the long unit
        strong = mapped["projections.csv"].head(4).assign(layer=1, source=sources, target=range(4))
        tables = mapped | {"projections.csv": strong, "units.csv": units}
        assert part.measure(Results(tables)).value == pytest.approx(share - 3 / 4)
        assert findings(tables)["targets_half_time"].units == [(1, 5), (1, 9)]
    alone = mapped | {"projections.csv": strong.assign(source=[9, 5, 9, 9])}
    finding = findings(alone)["targets_half_time"]
    assert (finding.units, finding.sample) == ([(1, 9)], 3)


def test_the_summary_lists_the_tied_units_and_a_series_keeps_its_projections(mapped, series):
    counts = mapped["units.csv"].query("layer == 1").set_index("unit")["strong_projections"]
    tied = mapped["summary.json"]["connectivity"]["most_projecting"]["tied"]
    assert tied == counts.index[counts == counts.max()].tolist()
    layers = series["over_training_layers.csv"].query("layer == 1").set_index("step")
    kept = series["projections_over_training.csv"]["step"].value_counts()
    assert kept.reindex(layers.index, fill_value=0).tolist() == list(layers["strong_projections"])


def test_the_methods_give_the_threshold_that_was_set(mapped):
    paragraph = " ".join(SECTIONS[0].methods(Results(mapped)))
    assert "|z| = 2.5," in paragraph and "chosen" not in paragraph


def test_an_integrator_too_slow_to_fit_is_marked_among_the_projections(mapped):
    units = mapped["units.csv"].assign(role="")
    slow = {"timescale": np.nan, "half_time": np.nan, "speed": "long", "role": "integrator"}
    units.loc[units.index[-1], list(slow)] = list(slow.values())
    ax = drawn(mapped | {"units.csv": units}, report.projections_by_timescale)[0].axes[0]
    (mark,) = (line for line in ax.lines if line.get_label() == "integrator")
    assert ax.get_xticklabels()[-1].get_text() == "more"
    assert mark.get_xdata() == pytest.approx([ax.get_xticks()[-1]], abs=0.25)


def test_the_core_graph_names_the_planted_units(mapped):
    figure, rows = drawn(mapped, report.core_graph)
    assert {text.get_text() for text in figure.axes[0].texts} == set(map(str, CORE))
    assert set(rows["source"].dropna()) == set(rows["unit"].dropna()) == set(CORE)


def test_the_profile_has_every_target_in_order_from_fast_to_slow(mapped):
    rows = report.outgoing_profile.table(Results(mapped)).query("gate == 'input'")
    assert sorted(rows["target"]) == list(range(40))
    assert rows["slow_rank"].dropna().is_monotonic_decreasing
    assert set(rows.query("z > threshold")["target"]) == set(CORE) - set(rows["source"])
