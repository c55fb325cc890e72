import warnings

import pandas as pd
import pytest

import lm_dynamics
from lm_dynamics import Results
from lm_dynamics.analyses.pairs.claims import pair_curves, pair_metrics
from lm_dynamics.analyses.pairs.stage import PairScorer
from lm_dynamics.core.errors import DataError
from lm_dynamics.models.pairs import PairSet
from tests.analyses.effects.test_stage import build, run  # noqa: F401
from tests.conftest import findings


@pytest.mark.parametrize("scored", [0, 1])
def test_a_task_whose_pairs_are_all_skipped_has_no_control(run, scored):  # noqa: F811
    rows = [("odd", "The boy sings", "The boy sing"), ("one", "The boy says", "The boy say")]
    source = pd.DataFrame(rows[: 1 + scored], columns=["task", "good", "bad"])
    with warnings.catch_warnings(action="ignore"):
        results = run(build(), source=source)
    assert results.pairs.control.isna().tolist() == [True, False][: 1 + scored]
    assert not any(each.clear for each in findings(results.tables).values())


def test_the_probe_gives_the_accuracies_of_the_table(needed):
    model, rows = build(carriers=()), needed["pairs.csv"].query("step == 0")
    metrics = pair_metrics(PairScorer(PairSet.read("agreement", model))(model.network))
    values = {row.group: row.value for row in metrics if not row.control}
    assert [values[f"{r.task}/{r.condition}"] for r in rows.itertuples()] == rows.accuracy.tolist()
    assert values["all"] == pytest.approx(rows.groupby("task").accuracy.mean().mean())


def test_a_task_cannot_take_the_name_of_the_mean_of_several(run):  # noqa: F811
    rows = [(task, "The boy says", "The boy say") for task in ("all", "one")]
    with pytest.raises(DataError, match=r"(?s)`all`.*Rename"):
        run(build(), source=pd.DataFrame(rows, columns=["task", "good", "bad"]))


def test_a_vocabulary_without_the_built_in_words_gets_one_sentence(run, make_model):  # noqa: F811
    results = run(make_model())
    assert (list(results), len(results.summary["notes"])) == (["summary"], 1)


def test_pairs_are_scored_alike_in_training_and_afterwards(train, tmp_path):
    path = tmp_path / "order.csv"
    lines = [f"The {noun} saw a river.,The saw {noun} a river." for noun in ("baker", "zebra")]
    path.write_text("\n".join(["good,bad", *lines, "A farmer left.,A left farmer."]))
    folder = train(tmp_path / "run", f"probes.pairs={path}", "probes.taggers=[]")
    live = Results.read(folder).curve("pair_accuracy", group="order")
    later = lm_dynamics.analyze(folder, preset="none", pairs=path, probes={"enabled": False}).pairs
    pd.testing.assert_series_equal(live, later.set_index("step").accuracy, check_names=False)
    assert later.step.tolist() == [0, 5, 30]
    for column in ("control", "threshold"):
        curve = pair_curves(Results.read(folder), column)["order"]
        assert curve.tolist() == pytest.approx(later[column].tolist())
    finding = findings(Results.read(folder).tables)["pair_accuracy"]
    assert (finding.value, finding.sample) == (live.iloc[-1], 3)
