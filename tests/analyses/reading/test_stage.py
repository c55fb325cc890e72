"""The gain of surprisal on reading times, against planted answers and a slow fit."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lm_dynamics
from lm_dynamics.analyses.reading.fit import Regression
from lm_dynamics.analyses.reading.report import reading_by_surprisal
from lm_dynamics.core.errors import DataError, SettingError
from lm_dynamics.models.language_model import Origin
from tests.analyses.stimuli import reading_times
from tests.conftest import findings

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def fitted(tmp_path, toy_text):
    def run(model, table, **settings):
        table.to_csv(path := tmp_path / "times.csv", index=False)
        text = toy_text / "story-00.txt"
        return lm_dynamics.analyze(model, text, preset="none", reading=path, **settings)

    return run


@pytest.fixture(scope="module")
def models(lively, make_hf):
    """The transformer's context is shorter than a text."""
    subword = lm_dynamics.load(*make_hf(max_position_embeddings=24))
    return {"word": lively(), "char": lively(level="char"), "subword": subword}


def with_surprisal(model, table):
    words = model.surprisal(table.groupby("text")["word"].agg(" ".join))
    return table.assign(bits=words["surprisal"], tokens=words["tokens"])


def slow_gain(table, folds, baseline):
    """Word by word, with a pseudo-inverse and SciPy's Gaussian. `folds` maps the rows kept."""
    table = table.assign(length=table["word"].str.len()).eval("product = length * frequency")
    rows = []
    for _, text in table.groupby("text"):
        for n in range(3, len(text)):
            near = text.iloc[n - 3 : n + 1][[*baseline, "bits"]].to_numpy(float).T.ravel()
            rows.append([text["text"].iloc[n], text["time"].iloc[n], 1, *near])
    rows = np.array([row for row in rows if np.isfinite(row).all()])
    y, fold, total = rows[:, 1], folds(rows), 0
    for x, sign in ((rows[:, 2:], 1), (rows[:, 2:-4], -1)):
        for held in (fold == k for k in range(10)):
            errors = y - x @ np.linalg.pinv(x[~held], 1e-10) @ y[~held]
            total += sign * stats.norm.logpdf(errors[held], scale=errors[~held].std()).sum()
    return len(y), total / len(y)


@pytest.mark.parametrize(("level", "texts"), [("word", 12), ("char", 4), ("subword", 12)])
def test_the_gain_is_that_of_a_slow_fit(models, fitted, level, texts):
    table = reading_times(texts, 300 // texts)
    table.loc[[7, 40], "time"] = np.nan
    table.loc[60, "word"] = "zebra"  # which only the subword model can read
    results = fitted(models[level], table.sample(frac=1, random_state=1))
    table, (row,) = with_surprisal(models[level], table), results.reading.itertuples()

    def folds(rows):
        return (rows[:, 0] - 1) % 10 if texts >= 10 else np.arange(len(rows)) * 10 // len(rows)

    lexical = ["length", "frequency", "product"]
    assert (row.words, row.gain) == pytest.approx(
        slow_gain(table, folds, [*lexical, "tokens"]), abs=1e-5
    )
    assert row.gain_without_tokens == pytest.approx(slow_gain(table, folds, lexical)[1], abs=1e-5)
    words = results.reading_words
    np.testing.assert_allclose(words["surprisal"], table["bits"], atol=1e-4)
    assert words["fitted"].sum() == row.words == 300 - 3 * texts - 2 - 4 * (level != "subword")
    assert row.perplexity == pytest.approx(2 ** table["bits"][words["fitted"]].mean(), 1e-4)


def test_planted_slopes_come_back_and_shuffled_times_give_no_gain(models, fitted):
    table = with_surprisal(models["subword"], reading_times(20, 40))
    table["time"] += 6 * table["bits"] + 2 * table["bits"].shift(fill_value=0)
    results = fitted(models["subword"], table)
    (row,) = results.reading.itertuples()
    assert (row.slope, row.spillover) == pytest.approx((6, 2), abs=1)
    assert row.control < row.ci_low < row.gain < row.ci_high
    assert findings(results.tables)["reading_gain"].clear
    table["time"] = np.random.default_rng(0).permutation(table["time"])
    results = fitted(models["subword"], table)
    assert results.reading["gain"][0] < 0.002 and not findings(results.tables)["reading_gain"].clear


def test_an_untrained_model_gains_nothing_from_its_number_of_tokens(make_model, fitted):
    table = with_surprisal(model := make_model(), reading_times(20, 40))
    results = fitted(model, table.eval("time = time + 60 * tokens"))
    assert results.reading["gain_without_tokens"][0] > 0.05 > 0.005 > results.reading["gain"][0]
    assert not results["findings"]["clear"].any()


def test_the_interval_covers_the_mean_of_texts_that_differ():
    rng, texts = np.random.default_rng(0), np.arange(600) // 10
    fit = Regression(np.zeros(600), texts)
    estimates = [
        fit.estimate(rng.normal(size=60)[texts] + rng.normal(size=600)) for _ in range(100)
    ]
    assert 88 <= sum(each.low < 0 < each.high for each in estimates) < 100


def test_counts_and_any_logarithm_of_them_give_one_gain(models, fitted):
    table = reading_times()
    counts = np.exp(2 * table["frequency"])
    forms = [counts, counts / 1e6, -np.log2(counts / 1e6), np.log10(counts / 1e6)]
    forms += [60 - np.log2(counts), 6 * counts / counts.max()]  # bits past 50, and percentages
    gains = [fitted(models["word"], table.assign(frequency=x)).reading["gain"][0] for x in forms]
    assert gains == pytest.approx([gains[0]] * len(forms))


def test_the_figure_credits_surprisal_with_nothing_that_length_explains(models, fitted):
    table = reading_times()
    results = fitted(models["char"], table.assign(time=9 * table["word"].str.len()))
    assert results.reading_words[["surprisal", "time"]].corr().iloc[0, 1] > 0.5
    assert np.ptp(reading_by_surprisal.table(results)["time"]) < 1e-6


def test_a_series_begins_at_no_tokens_even_if_its_first_snapshot_does_not_say(models, fitted):
    model = replace(models["word"], origin=Origin(step=0))
    assert fitted(model, reading_times()).reading["tokens"].tolist() == [0]


def test_without_the_tables_frequencies_wordfreq_gives_them(models, fitted, monkeypatch):
    table = reading_times().drop(columns="frequency")
    monkeypatch.setitem(sys.modules, "wordfreq", None)
    with pytest.raises(SettingError, match="pip install wordfreq"):
        fitted(models["word"], table)
    lists = SimpleNamespace(word_frequency=lambda word, language: (language == "de") / len(word))
    monkeypatch.setitem(sys.modules, "wordfreq", lists)
    words = fitted(models["word"], table, reading_language="de").reading_words
    np.testing.assert_allclose(words["frequency"], -np.log(words["word"].str.len()))
    assert "reading_language=" in " ".join(fitted(models["word"], table).summary["warnings"])


def test_a_model_with_no_start_token_fits_no_word_that_needs_the_first(models, fitted):
    results = fitted(models["subword"], reading_times(), load={"start_token": "none"})
    assert results.reading["words"][0] == 12 * (20 - 4) and results.reading["gain"].notna().all()


@pytest.mark.parametrize(
    ("change", "said"), [({"word": "zebra"}, "240 are unknown"), ({"time": 5}, "same 'time'")]
)
def test_a_table_that_cannot_be_fitted_is_refused(models, fitted, change, said):
    with pytest.raises(DataError, match=said):
        fitted(models["word"], reading_times().assign(**change))


@pytest.mark.slow
def test_gpt2_has_its_published_surprisals_and_gain_on_provo(shared_data):
    path = shared_data / "reading" / "provo.tsv"
    results = lm_dynamics.analyze("hf:openai-community/gpt2", preset="none", reading=path)
    published = pd.read_csv(path, sep="\t", quoting=3)["gpt2"]
    np.testing.assert_allclose(results.reading_words["surprisal"] * np.log(2), published, atol=0.02)
    (row,) = results.reading.itertuples()
    assert (row.gain, row.gain_without_tokens) == pytest.approx((0.0363, 0.0363), abs=0.003)
    assert findings(results.tables)["reading_gain"].clear
