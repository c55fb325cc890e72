import shutil

import numpy as np
import pytest
import torch

import lm_dynamics
from lm_dynamics.analyses.readouts.probe import Readouts
from lm_dynamics.pipeline.probes.tagger_tasks import Skipped


def ridge_guesses(x, labels, fitted):
    """Least squares on standardised units, with the penalty as further rows."""
    names, codes = np.unique(labels[:fitted], return_inverse=True)
    x = (x - x[:fitted].mean(0)) / x[:fitted].std(0)
    y, width = np.eye(len(names))[codes], x.shape[1]
    design = np.vstack([x[:fitted], np.sqrt(0.01 * fitted) * np.eye(width)])
    weights = np.linalg.lstsq(design, np.vstack([y - y.mean(0), np.zeros((width, len(names)))]))[0]
    return names[(x @ weights + y.mean(0)).argmax(1)]


@pytest.mark.parametrize("level", ["word", "char"])
def test_accuracy_from_sums_is_that_of_least_squares_on_the_states(
    prepare, make_model, values, level
):
    model = make_model(level=level)
    suite = prepare(model)
    measured, probe_set = values(suite.measure(model).rows), suite.probe_set
    fitted, scored = suite.summary["readouts"].values()
    ends = np.cumsum([len(words) - probe_set.warmup for words in probe_set.passages])
    assert ends[-1] - scored == min(ends[ends >= fitted])
    for group, labels in (("pos", np.array(probe_set.tags)), ("topic", np.array(probe_set.topics))):
        for layer, x in probe_set.states(model).items():
            right = (ridge_guesses(x.double().numpy(), labels, fitted) == labels)[-scored:]
            assert measured["readout_accuracy", layer, group, ""] == pytest.approx(right.mean())
        names, counts = np.unique(labels[:fitted], return_counts=True)
        majority = (labels[-scored:] == names[counts.argmax()]).mean()
        assert measured["readout_accuracy", 1, group, "majority"] == pytest.approx(majority)


def test_planted_tags_are_read_out_and_permuted_ones_are_not(suite, make_model, toy_tag, values):
    model = make_model()
    tags = np.unique(list(map(toy_tag, model.vocabulary.tokens)), return_inverse=True)[1]
    model.network.embedding.weight.data = torch.eye(7)[tags, :6]
    measured = values(suite.measure(model).rows)
    assert measured["readout_accuracy", -1, "pos", ""] > 0.98
    assert measured["readout_accuracy", -1, "pos", "permuted"] < 0.9
    assert measured["readout_accuracy", -1, "topic", ""] < 0.4
    errors = [measured["readout_standard_error", -1, group, ""] for group in ("pos", "topic")]
    assert errors[0] < 0.01 < errors[1]


def test_labels_that_no_scored_word_has_are_skipped(suite):
    labels = ["a"] * 10 + [None] * (len(suite.probe_set.words) - 10)
    with pytest.raises(Skipped, match="have a label"):
        Readouts({"x": [None] * len(labels)}, suite.probe_set, 0)
    assert ("x", "") not in Readouts({"x": labels}, suite.probe_set, 0).codes


def test_a_recorded_step_without_read_outs_is_measured_again(trained_run, tmp_path):
    folder = shutil.copytree(trained_run, tmp_path / "run")
    live = lm_dynamics.Results.read(folder).metrics
    planted = live.assign(value=live.value.mask(live.metric == "cka", 0.125))
    is_lost = live.metric.str.startswith("readout") & (live.step == 5)
    planted[~is_lost].to_csv(folder / "metrics.csv", index=False)
    again = lm_dynamics.analyze(folder, preset="none")
    assert again.summary["probes"]["recorded_steps"] == [0, 30]
    assert set(again.metrics.query("metric == 'cka' and step != 5").value) == {0.125}
    at_5 = "step == 5 and layer.notna()"
    assert is_lost.any()
    assert again.metrics.query(at_5).value.tolist() == pytest.approx(
        live.query(at_5).value.tolist(), abs=1e-5
    )
