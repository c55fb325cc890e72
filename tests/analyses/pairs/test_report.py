"""In `needed`, the model knows nothing of number at step 0, and is always right at step 10."""

import pytest

from lm_dynamics.analyses.pairs.report import pair_accuracy, pairs_over_training
from lm_dynamics.core.sections import Lead
from tests.conftest import drawn, findings


def test_accuracy_is_given_with_its_control_and_the_step_from_which_it_is_clear(needed):
    said = findings(needed, "pairs")
    accuracy, tasks = said["pair_accuracy"], said["clear_tasks"]
    assert (accuracy.value, accuracy.control, accuracy.step) == pytest.approx((1, 0.5, 10))
    assert accuracy.clear and accuracy.sample == needed["pairs.csv"].query("step == 0").pairs.sum()
    assert "100%" in accuracy.sentence and "50%" in accuracy.sentence
    assert (tasks.value, tasks.step, tasks.clear) == (3, 10, True)


def test_the_first_snapshot_alone_is_not_clear(needed):
    said = findings(needed | {"pairs.csv": needed["pairs.csv"].query("step == 0")}, "pairs")
    assert list(said) == ["pair_accuracy"] and not said["pair_accuracy"].clear


@pytest.mark.parametrize(("built_in", "lead"), [(True, Lead.SPARE), (False, Lead.NEEDED)])
def test_a_users_own_pairs_always_open_the_page(needed, built_in, lead):
    summary = needed["summary.json"]
    summary = summary | {"pairs": summary["pairs"] | {"built_in": built_in}}
    assert findings(needed | {"summary.json": summary}, "pairs")["pair_accuracy"].lead == lead


def test_the_figures_hold_each_conditions_accuracy_and_each_tasks_mean(needed, legible):
    (dots, last), (lines, curves) = drawn(needed, pair_accuracy), drawn(needed, pairs_over_training)
    assert last[["step", "accuracy"]].to_numpy().tolist() == [[10, 1]] * 8
    simple = needed["pairs.csv"].query("task == 'simple' and step == 0")
    first = curves.query("task == 'simple' and step == 0")
    assert first.group.tolist() == ["simple/singular", "simple/plural", "simple"]
    assert first.accuracy.tolist() == pytest.approx([*simple.accuracy, simple.accuracy.mean()])
    assert first.control.iloc[-1] == pytest.approx(simple.control.mean())
    legible({"pair_accuracy": dots, "pairs_over_training": lines})
