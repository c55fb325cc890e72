"""In `needed`, unit 5 of layer 1 carries the subject's number from step 10 on."""

import pandas as pd
import pytest

from lm_dynamics import Results
from lm_dynamics.analyses.effects.report import SECTIONS
from lm_dynamics.core.sections import WHAT_UNITS_DO, answers
from lm_dynamics.measures.effects import wilson
from tests.conftest import contents, drawn, findings


def test_the_findings_name_the_unit_and_the_step_at_which_it_appears(needed):
    said, rows = findings(needed, "effects"), needed["unit_effects.csv"]
    total = said.pop("confirmed_units")
    assert (total.value, total.sample, total.clear) == (1, 24, True)
    assert [(each.units, each.clear) for each in said.values()] == [([(1, 5)], True)] * 3
    effect = said["accuracy_without_unit"]
    assert (effect.value, effect.control) == (rows.query("confirmed").accuracy.min(), 1)
    assert f"from 100% to {effect.value:.0%}" in effect.sentence
    assert said["onset_of_dependence"].step == 10
    assert (said["flipped"].value, said["flipped"].control) == (1, 0)


def test_a_patch_that_does_no_more_than_other_units_is_not_clear(needed):
    patches = needed["unit_patches.csv"].assign(control=lambda rows: rows.flipped)
    assert not findings(needed | {"unit_patches.csv": patches})["flipped"].clear


@pytest.mark.parametrize(
    ("flips", "pairs", "control", "clear"),
    [
        (1, 30, 0, False),
        (1, 2, 0, False),
        (1, 2, None, False),
        (7, 30, 0.1, False),
        (9, 30, 0, True),
    ],
)
def test_a_few_flipped_answers_are_not_clear(needed, flips, pairs, control, clear):
    shares = dict(zip(("flipped", "ci_low", "ci_high"), wilson(flips, pairs), strict=True))
    patches = needed["unit_patches.csv"].assign(**shares, pairs=pairs, control=control)
    patches = patches.astype({"control": float})
    assert findings(needed | {"unit_patches.csv": patches})["flipped"].clear == clear


def test_an_effect_that_was_not_confirmed_is_neither_clear_nor_followed(needed):
    tables = needed | {"unit_effects.csv": needed["unit_effects.csv"].assign(confirmed=False)}
    (total,) = findings(tables, "effects").values()
    assert (total.measure, total.value, total.clear) == ("confirmed_units", 0, False)
    assert not any(drawn(tables, plot) for plot in SECTIONS[0].plots[1:])


def test_a_confirmed_unit_is_among_the_answers_and_in_the_methods(needed):
    report = contents(needed)
    first, *rest = answers(report.findings)[WHAT_UNITS_DO]
    assert (first.measure, first.units) == ("accuracy_without_unit", [(1, 5)])
    assert 10 in [each.step for each in rest]
    paragraph, references = report.methods()
    assert all(fact in paragraph for fact in ("24 units", "at zero", "10 points", "patched"))
    assert any("Lakretz" in each for each in references)


def test_the_figures_hold_the_planted_unit(needed, legible):
    made = {plot.name: drawn(needed, plot) for plot in SECTIONS[0].plots}
    legible({name: figure for name, (figure, _) in made.items()})
    units, traces, patches, course = (rows for _, rows in made.values())
    worst = needed["unit_effects.csv"].change.min()
    assert units.query("confirmed")[["layer", "unit", "change"]].values.tolist() == [[1, 5, worst]]
    assert len(units) == 24 and "half_time" in units
    for name, rows in (("unit_traces.csv", traces), ("unit_patches.csv", patches)):
        longest = needed[name].query("task == 'attractor'").reset_index(drop=True)
        pd.testing.assert_frame_equal(rows, longest)
    assert course.step.tolist() == [0, 10]
    assert course.intact.iloc[-1] == pytest.approx(1) and course.silenced.iloc[-1] <= 0.5


def test_several_confirmed_units_are_shown_with_the_strongest_first(needed):
    tables = dict(needed)
    for name in ("unit_effects", "unit_traces", "unit_patches", "effects_over_training"):
        rows = needed[f"{name}.csv"].query("layer == 1 and unit == 5")
        weaker = rows.assign(layer=0, change=rows.get("change", 0) / 2)[rows.columns]
        tables[f"{name}.csv"] = pd.concat([weaker.query("task != 'attractor'"), rows])
    for plot in SECTIONS[0].plots[1:]:
        shown = plot.table(Results(tables)).drop_duplicates(["layer", "unit", "task"])
        assert shown.layer.tolist() == [1, 0]
