"""The findings that a page opens with, the timeline, and the methods paragraph."""

import re

import pandas as pd

from lm_dynamics import Results
from lm_dynamics.core.sections import answers
from tests.conftest import contents, findings


def by_step(*values):
    return dict(zip((0, 10, 100, 1000), values, strict=True))


def said(tables):
    return " ".join(Results(tables).findings())


def test_the_answers_lead_the_findings_and_none_is_said_twice(mapped, series, training):
    for tables in (mapped, series, training):
        opening, sentences = answers(contents(tables).findings), Results(tables).findings()
        assert 3 <= len(opening) <= 5 and len(sentences) == len(set(sentences))
        assert sentences[: len(opening)] == [each[0].sentence for each in opening.values()]
        assert all(any(pd.notna(f.value) for f in each) for each in opening.values())


def test_findings_csv_holds_every_finding_with_its_question_and_measure(mapped, series, needed):
    for tables in (mapped, series, needed):
        rows = tables["findings.csv"]
        assert sorted(rows["sentence"]) == sorted(Results(tables).findings())
        assert rows[["analysis", "question", "measure"]].map(bool).all(axis=None)
        assert not rows.query("ci_low > value or value > ci_high")["measure"].tolist()


def test_a_training_run_opens_with_its_perplexity(training):
    summary, first = training["summary.json"], Results(training).findings()[0]
    assert findings(training)["perplexity"].value == summary["valid_perplexity"]
    assert f"{summary['tokens']:,}" in first and f"{summary['test_perplexity']:.3g}" in first


def test_an_analysis_opens_with_its_slow_units_and_its_core(mapped):
    opening = [f for each in answers(contents(mapped).findings).values() for f in each]
    firsts = mapped["units.csv"].query("slow_rank == 1").fillna({"half_time": float("inf")})
    slowest = tuple(firsts.nlargest(1, ["half_time", "area"])[["layer", "unit"]].iloc[0])
    assert {"timescales", "features"} <= {f.analysis for f in opening if slowest in f.units}
    short = (mapped["units.csv"].query("layer == 1 and speed != ''")["timescale"] < 3).mean()
    assert any(f"{short:.0%} of units" in finding.sentence for finding in opening)


def test_a_users_probe_is_among_the_first_findings(made_up):
    tables = made_up({("train_loss",): {0: 9, 9: 5}, ("sparsity",): {9: 0.5}})
    assert findings(tables)["sparsity"].value == 0.5
    assert findings(tables)["sparsity"].sentence in Results(tables).findings()[:2]


def test_a_perplexity_is_tied_to_the_weights_that_gave_it(made_up):
    curves = {("valid_perplexity",): {10: 90.0}}
    scores = {"steps": 25, "valid_perplexity": 85.0, "test_perplexity": 80.0}
    scores["best"] = {"step": 5, "valid_perplexity": 70.0, "test_perplexity": 60.0}
    for status, numbers in {
        "interrupted": [25, 90, 10],
        "finished": [25, 85, 80, 5, 70, 60],
    }.items():
        finding = findings(made_up(curves, status=status, **scores))["perplexity"]
        assert list(map(int, re.findall(r"\d+", finding.sentence))) == numbers
        assert finding.value == numbers[1]


def test_a_series_has_findings_on_training_the_probes_and_the_other_model(series):
    heard = {finding.analysis for finding in contents(series).findings}
    assert {"connectivity", "over_training", "similarity", "concentration", "timeline"} <= heard


def test_no_missing_table_or_value_breaks_a_sentence(training, mapped, series):
    for tables in (training, mapped, series):
        for name, table in tables.items():
            variants = [{key: value for key, value in tables.items() if key != name}]
            if isinstance(table, pd.DataFrame) and name != "metrics.csv":
                variants.append(tables | {name: table.iloc[:0]})
            if tables is series and name in mapped:
                continue
            for variant in variants:
                text = said(variant)
                assert text and not re.search(r"\b(nan|None(?! of)|inf)\b|–", text), name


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
    tables = made_up(curves)
    _, rows, figure = next(
        each for each in contents(tables).figures() if each[0].name == "timeline"
    )
    steps = rows.drop_duplicates("measure").set_index("measure")["gained_by"].fillna(-1).to_dict()
    gaining = {"POS similarity": 10, "training loss": 100, "next POS similarity": 100}
    assert steps == gaining | {"minimal pairs": 1000, "topic similarity": -1}
    (ax,) = figure.axes
    assert [line.get_xdata()[0] for line in ax.lines[1::2]] == [10, 100, 100, 1000]
    assert re.findall(r"0\.\d+", ax.texts[0].get_text()) == ["0.20", "0.50", "0.30", "0.05"]
    finding = findings(tables)["measures_that_gain"]
    assert (finding.value, finding.sample, finding.clear) == (4, 5, True)
    places = [finding.sentence.index(name) for name in steps]
    assert places == sorted(places)


def test_a_timeline_on_which_nothing_gains_is_not_drawn(made_up):
    flat = {("train_loss",): by_step(*[5] * 4), ("pair_accuracy", None, "all"): by_step(*[0.5] * 4)}
    assert "timeline" not in Results(made_up(flat)).figures()
    assert not findings(made_up(flat))["measures_that_gain"].clear


def methods(tables):
    sentences, references = contents(tables).sentences()
    return " ".join(sentences), references


def test_the_methods_give_the_folders_own_settings_and_cite_only_what_was_done(mapped, training):
    (analysed, _), (trained, _) = both = methods(mapped), methods(training)
    for phrase in ("10 trials", "3 random ones", "|z| = 2.5,", "4 passages of 120", "10 resamples"):
        assert phrase in analysed
    for phrase in ("seeded 5%", "On 1 passage of 120", "Of 99 random", "among 4 groups matched"):
        assert phrase in analysed
    for phrase in ("against 10 features", "On 15 passages", "; shuffled beyond"):
        assert phrase in analysed
    for phrase in ("for 30 steps", "8 sequences of 12 tokens", "AdamW", "over 4 directions"):
        assert phrase in trained
    assert "Saphra" not in analysed and "Chien" not in trained
    for paragraph, references in both:
        cited = set(re.findall(r"\((\w+)[^()]*, 20\d\d\)", paragraph))
        assert cited == {re.match(r"\w+", each)[0] for each in references}
        assert cited and not re.search(r"\b(None|nan)\b|–", paragraph)


def test_the_methods_say_how_many_pairs_were_dropped_and_why(made_up):
    pairs = {"built_in": False, "pairs": 80, "skipped": 520, "with_unknown_words": 7}
    pairs["skipped_for"] = {"unknown word": 519, "too long": 1}
    paragraph, _ = methods(made_up({}, kind="analysis", pairs=pairs))
    for phrase in ("80 minimal", "600 pairs, 520", "unknown word: 519; too long: 1", "7 scored"):
        assert phrase in paragraph
