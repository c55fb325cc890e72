import numpy as np
import pytest
from pytest import approx

from lm_dynamics.analyses.concentration.report import frequency_correlation
from tests.conftest import contents, drawn, findings

RHO, MEASURE = "gradient_frequency_correlation", "frequency_correlation"


def correlations(rho, rows):
    curves = {(RHO, 1, group): dict(enumerate(rho)) for group in ("all", "open")}
    curves |= {
        (f"{RHO}_types", *key[1:]): dict.fromkeys(curve, 1000) for key, curve in curves.items()
    }
    curves |= {(RHO, 1, "all", "decoder_row"): dict(enumerate(rows))}
    return curves | {("train_loss",): {0: 9, 1: 5}}


@pytest.mark.parametrize(
    ("rho", "types", "verdict"),
    [(0.3, 1000, "rises with"), (-0.3, 1000, "falls with"), (0.3, 20, "no clear correlation")],
)
def test_a_correlation_is_claimed_only_if_its_interval_leaves_out_zero(
    made_up, rho, types, verdict
):
    curves = {(RHO, 1, "all"): {9: rho}, (f"{RHO}_types", 1, "all"): {9: types}}
    curves |= {(RHO, 1, "all", "decoder_row"): {9: 0.25}, (f"input_{RHO}", 1, "all"): {9: -0.1}}
    finding = findings(made_up(curves))[MEASURE]
    assert (finding.value, finding.control, finding.sample) == (rho, 0.25, types)
    assert (finding.ci_low < 0 < finding.ci_high) == (types == 20)
    assert all(part in finding.sentence for part in (verdict, "+0.25", "−0.10"))
    assert not finding.clear  # one snapshot has not beaten the untrained model


def test_the_highest_of_many_chance_correlations_is_no_finding(made_up):
    for noise in np.random.default_rng(0).normal(0, 1000**-0.5, (10, 20)):
        said = findings(made_up(correlations(noise, 0 * noise)))
        assert not said[MEASURE].clear and said["measures_that_gain"].value == 1  # the loss
        assert not any("highest at" in finding.sentence for finding in said.values())


@pytest.mark.parametrize(
    ("rho", "rows", "is_correlated", "is_clear"),
    [
        ((0, 0.4), (0, 0), True, True),
        ((0, 0.4), (0, 0.4), True, False),
        ((0.4, 0.4), (0, 0), False, False),
    ],
)
def test_a_correlation_must_beat_step_0_and_the_decoders_rows(
    made_up, rho, rows, is_correlated, is_clear
):
    said = findings(made_up(correlations(rho, rows)))
    assert said[MEASURE].clear == is_clear and said["measures_that_gain"].value == 1 + is_clear
    assert ("rises with" in said[MEASURE].sentence) == is_correlated
    assert ("may explain it" in said[MEASURE].sentence) == (is_correlated and not is_clear)


def test_the_band_is_fishers_interval_and_the_control_has_none(made_up):
    tables = made_up(correlations((0, 0.4), (0, 0.1)), widths=[8, 8])
    _, rows = drawn(tables, frequency_correlation)
    real, control = rows.query("step == 1 and group == 'all'").to_dict("records")
    assert [real["ci_low"], real["ci_high"]] == approx([0.3445, 0.4528], abs=1e-4)
    assert control["value"] == 0.1 and np.isnan(control["ci_low"])


def test_no_missing_metric_breaks_a_probes_finding_or_a_figures_table(training):
    metrics = training["metrics.csv"]
    for lost in ("", "types", "gradient", "activation", "error", "svcca", "fixed", "accuracy"):
        report = contents(
            training | {"metrics.csv": metrics[~metrics["metric"].str.contains(lost)]}
        )
        assert not any("nan" in finding.sentence.split() for finding in report.findings)
        probes = ("readouts", "similarity", "concentration")
        plots = [plot for name, s in report.sections if name in probes for plot in s.plots]
        tables = [plot.table(report.subject) for plot in plots]
        assert sum(rows is not None and len(rows) > 0 for rows in tables) >= 3 * bool(lost)
