import numpy as np
import pytest
from pytest import approx

from lm_dynamics import Results
from lm_dynamics.analyses.readouts.report import courses, readouts
from lm_dynamics.analyses.readouts.tables import READOUT
from lm_dynamics.core.metrics import EMBEDDING
from tests.analyses.similarity.curves import EARLY, FALLING, LATE, readout
from tests.conftest import drawn, findings


@pytest.mark.parametrize(
    ("curves", "step"),
    [
        (readout("pos", EARLY), 10),
        (readout("pos", (0.2, 0.6, 0.3, 0.6)), 1000),  # an early peak that passes
        (readout("pos", EARLY, permuted=EARLY), None),
        (readout("pos", LATE, error=0.05), None),
        (readout("pos", FALLING), None),
    ],
)
def test_a_read_out_is_learned_only_if_it_beats_step_0_its_controls_and_its_error(
    made_up, curves, step
):
    finding = findings(made_up(curves))["pos_readout"]
    assert (finding.clear, finding.step) == (step is not None, step)


def test_without_step_0_a_read_out_is_only_described(made_up):
    curves = readout("pos", EARLY) | readout("topic", LATE)
    said = findings(made_up({key: {s: v for s, v in c.items() if s} for key, c in curves.items()}))
    pos = said["pos_readout"]
    assert [pos.value, pos.ci_low, pos.ci_high, pos.control] == approx([0.4, 0.38, 0.42, 0.11])
    assert "40%" in pos.sentence and "11%" in pos.sentence
    assert "steps_from_pos_to_topic" not in said and not any(f.clear for f in said.values())


def test_the_figure_has_two_standard_errors_around_the_real_curve_alone(made_up):
    _, rows = drawn(made_up(readout("pos", EARLY), widths=[8, 8]), readouts)
    real = rows[rows["control"] == ""]
    assert real["ci_high"].tolist() == approx(np.add(EARLY, 0.02))
    assert rows["ci_low"].count() == len(real) == len(rows) / 3


@pytest.mark.parametrize("embedded", [0.39, 0.3])
def test_the_headline_and_the_timeline_show_the_strongest_control(made_up, embedded):
    curves = readout("pos", EARLY) | readout("topic", LATE)
    tables = made_up(curves | {(READOUT, EMBEDDING, "pos"): {1000: embedded}})
    said = findings(tables)
    assert f"POS ({embedded:.0%} from the embedding)" in said["steps_from_pos_to_topic"].sentence
    assert next(courses(Results(tables))).control == ("embedding", embedded)
    assert ("no use of context" in said["pos_readout"].sentence) == (embedded > 0.38)
