"""The findings that a page opens with, ties, and the methods paragraph."""

import re

import pandas as pd
import pytest

from lm_dynamics.analyses.connectivity import claims as connections
from lm_dynamics.analyses.connectivity import report as connectivity
from lm_dynamics.analyses.over_training import report as over_training
from lm_dynamics.analyses.timescales import slow_units
from lm_dynamics.api.results import Results
from lm_dynamics.report import timeline
from lm_dynamics.report.answers import answers
from lm_dynamics.report.methods import methods, references
from lm_dynamics.report.writing import findings
from lm_dynamics.study import report as claims
from tests.report.invented import SLOW, UNFITTED, invented

STEPS = (0, 10, 100, 1000)


def by_step(*values):
    return dict(zip(STEPS, values, strict=True))


def test_the_answers_lead_the_findings_and_none_is_said_twice(mapped, series, training):
    for tables in (mapped, series, training):
        found, said = answers(Results(tables)), findings(tables)
        assert 3 <= len(found) <= 5 and len(said) == len(set(said))
        assert said[: len(found)] == [answer.sentences[0] for answer in found]
        assert all(re.search(r"\d", " ".join(answer.sentences)) for answer in found)


def test_every_positive_ablation_is_among_the_answers_of_a_crowded_page(series, mapped):
    def harm(hurts):
        verdicts = ["hurts more than random groups" if h else "no more" for h in hurts]
        rows = mapped["ablation.csv"].assign(matched_verdict="inconclusive", verdict=verdicts)
        found = answers(Results(series | {"ablation.csv": rows}))
        return [s for answer in found if "Ablation" in answer.sections for s in answer.sentences]

    *positive, rest = harm([False, True, True, True])
    assert len(positive) == 3 and all("stands out" in sentence for sentence in positive)
    assert rest == "No unusual harm was shown for the controllers on all tokens."
    assert harm([False] * 4) == []


def test_a_confirmed_unit_is_among_the_answers_and_in_the_methods(needed):
    (answer,) = (a for a in answers(Results(needed)) if a.question == "What do units do?")
    assert "Silencing unit 5 of layer 1" in answer.sentences[0] and answer.units == [(1, 5)]
    assert "from step 10 on" in " ".join(answer.sentences)
    for phrase in ("Each of 24 units was held at zero", "cost 10 points", "were patched"):
        assert phrase in methods(Results(needed))


def test_the_timeline_orders_the_measures_and_names_ties_and_flat_ones(made_up):
    curves = {
        ("train_loss",): by_step(9, 8, 5.1, 5),
        ("pair_accuracy", None, "all"): by_step(0.5, 0.5, 0.6, 0.9),
        ("pair_accuracy", None, "task"): by_step(0.5, 0.5, 0.6, 0.9),
        ("pair_accuracy", None, "all", "context_free"): by_step(*[0.5] * 4),
        ("pair_accuracy", None, "task", "threshold"): by_step(*[0.55] * 4),
        ("fixed_rank_cca", 1, "pos"): by_step(0.2, 0.5, 0.4, 0.3),
        ("fixed_rank_cca", 1, "next_pos"): by_step(0.2, 0.3, 0.5, 0.5),
        ("fixed_rank_cca", 1, "topic"): by_step(0.2, 0.2, 0.21, 0.2),
    }
    for tagger in ("pos", "next_pos", "topic"):
        for control in ("misaligned", "untrained"):
            curves["fixed_rank_cca", 1, tagger, control] = by_step(*[0.05] * 4)
    results = Results(made_up(curves))
    assert timeline.findings(results) == [
        "The measures make 90% of their gain in this order: POS similarity by step 10; training "
        "loss and next POS similarity by step 100; minimal pairs by step 1,000. There is no clear "
        "gain, over the first step and the controls, in topic similarity."
    ]
    (ax,) = timeline.timeline.draw(results).axes
    assert [line.get_xdata()[0] for line in ax.lines[1::2]] == [10, 100, 100, 1000]
    assert ax.texts[0].get_text() == "POS similarity: 0.20 → 0.50 → 0.30 (untrained tagger 0.05)"


def test_the_timeline_has_the_step_at_which_a_single_unit_turns_slow():
    tables = invented(steps=STEPS)
    history = tables["over_training.csv"]
    history["area"] = 0.1 + 0.8 * ((history["unit"] == SLOW) & (history["step"] >= 100))
    (course,) = timeline.courses(Results(tables))
    assert (course.step, course.label) == (100, "Largest area of a unit: 0.10 → 0.90")
    tables["summary.json"]["order_gain"] = 0.0  # as in a series of untrained models
    assert [course.step for course in timeline.courses(Results(tables))] == [None]


def test_a_timeline_on_which_nothing_gains_is_a_sentence(made_up):
    flat = {("train_loss",): by_step(*[5] * 4), ("pair_accuracy", None, "all"): by_step(*[0.5] * 4)}
    results = Results(made_up(flat))
    assert timeline.timeline.draw(results) is None
    assert timeline.findings(results)[0].startswith("There is no clear gain")


def test_the_slowest_units_are_named_with_the_step_from_which_they_stay_long():
    tables = invented(steps=STEPS)
    named, since = slow_units.findings(Results(tables))
    assert re.findall(r"(\d+) \(", named) == [str(unit) for unit in (*UNFITTED, SLOW)]
    assert "half-time 12.0 words" in named and "ranked by area" in named
    assert since.startswith("Units 9 and 4 stay long")
    assert since.endswith("from step 0 (the first snapshot); unit 7 from step 100.")
    history = tables["over_training.csv"]
    history.loc[(history["unit"] == 9) & (history["step"] == 100), "speed"] = "short"
    assert "unit 9 from step 1,000 (only" in slow_units.findings(Results(tables))[1]
    history.loc[history["unit"] == 4, "speed"] = "short"
    assert slow_units.findings(Results(tables))[1].endswith("; unit 4 is not long.")


@pytest.mark.parametrize(("low", "is_tie"), [(11, False), (1, True)])
def test_a_slowest_unit_whose_interval_overlaps_others_is_not_called_clear(low, is_tie):
    tables = invented()
    units = tables["units.csv"].dropna(subset="half_time")
    units = units.assign(ci_low=units["ci_low"].mask(units["unit"] == SLOW, low))
    assert ("not clear" in slow_units.findings(Results(tables | {"units.csv": units}))[0]) == is_tie


def test_a_tie_for_most_projections_is_said_and_its_claim_covers_every_tied_unit(mapped):
    def measured(tables):
        part = next(part for part in connections.PARTS if part.name == "C6b")
        return part.measure(Results(tables)).value

    units = mapped["units.csv"].assign(speed=lambda t: t["unit"].map({1: "long"}).fillna("short"))
    share = mapped["summary.json"]["connectivity"]["layer_timescales"]["share_short"]
    for sources in ([5, 9, 9, 5], [9, 5, 5, 9]):  # whichever of the two targets the long unit
        strong = mapped["projections.csv"].head(4).assign(layer=1, source=sources, target=range(4))
        tables = mapped | {"projections.csv": strong, "units.csv": units}
        assert measured(tables) == pytest.approx(share - 3 / 4)
        assert "2 units (5 and 9) tie" in " ".join(connectivity.findings(Results(tables)))
    alone = mapped | {"projections.csv": strong.assign(source=[9, 5, 9, 9])}
    assert "Unit 9 projects most, to 3 units" in " ".join(connectivity.findings(Results(alone)))


def test_the_summary_lists_the_tied_units_and_a_series_keeps_its_projections(mapped, series):
    counts = mapped["units.csv"].query("layer == 1").set_index("unit")["strong_projections"]
    tied = mapped["summary.json"]["connectivity"]["most_projecting"]["tied"]
    assert tied == counts.index[counts == counts.max()].tolist()
    layers = series["over_training_layers.csv"].query("layer == 1").set_index("step")
    kept = series["projections_over_training.csv"]["step"].value_counts()
    assert (
        kept.reindex(layers.index, fill_value=0).tolist() == layers["strong_projections"].tolist()
    )


@pytest.mark.parametrize(("width", "first"), [(12, ["9", "4"]), (40, ["slow", "fast"])])
def test_a_heat_maps_ticks_are_unit_numbers_or_words_and_never_ranks(width, first):
    figure = over_training.units_over_training.draw(Results(invented(width=width, steps=STEPS)))
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()][:2] == first


def test_the_overview_of_claims_has_named_columns_and_a_verdict_in_every_row(mapped_folder):
    cells: pd.DataFrame = claims.SECTION.listings[0](Results.read(mapped_folder)).cells
    assert list(cells) == ["claim", "what it says", "verdict"]
    assert set(cells["verdict"]) == {"inconclusive", "not measured"}


def test_the_methods_give_the_folders_own_settings_and_cite_only_what_was_done(mapped, training):
    analysed, trained = methods(Results(mapped)), methods(Results(training))
    for phrase in ("10 trials", "3 random ones", "|z| = 2.5,", "4 passages of 120", "10 resamples"):
        assert phrase in analysed
    for phrase in ("seeded 5%", "On 1 passage of 120", "99 fixed random", "among 4 groups matched"):
        assert phrase in analysed
    for phrase in ("against 10 features", "On 15 passages", "cut, shuffled or replaced"):
        assert phrase in analysed
    for phrase in ("for 30 steps", "8 sequences of 12 tokens", "AdamW", "over 4 directions"):
        assert phrase in trained
    assert "Saphra" not in analysed and "Chien" not in trained
    for paragraph in (analysed, trained):
        cited = set(re.findall(r"\((\w+)[^()]*, 20\d\d\)", paragraph))
        assert cited == {re.match(r"\w+", each)[0] for each in references(paragraph)}
        assert cited and not re.search(r"\b(None|nan)\b|–", paragraph)
