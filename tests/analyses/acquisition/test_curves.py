import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq, curve_fit

import lm_dynamics
from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.analyses.acquisition.curves import derived
from lm_dynamics.analyses.acquisition.report import lookup, regression
from lm_dynamics.analyses.concentration.probe import ConcentrationProbe, WordSampler
from lm_dynamics.api.results import TABLES
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.probes.probe_set import Passage
from lm_dynamics.report.page import Frame, render_page
from lm_dynamics.report.privacy import without_text
from lm_dynamics.text.tokenizer import Tokenizer
from tests.conftest import contents, findings
from tests.report.test_explorer import PHONE, browser  # noqa: F401

STEPS = np.array([0, 1, 3, 10, 30, 60, 100, 200, 400, 800, 1500, 3000, 6000, 10_000, 20_000])
FREQUENCIES = np.geomspace(100_000, 10, 200).round()
MIDDLES = 3000 * FREQUENCIES**-0.4


def sigmoid(x, high, low, middle, rate):
    return low + (high - low) / (1 + np.exp(rate * (x - middle)))


def run_of(curves, steps=STEPS, chance=15.0, words=()):
    """The tables of a run whose words have these curves, the commonest first."""
    n = np.arange(len(curves))
    types = pd.DataFrame({"word": [*words, *(f"w{i}" for i in n[len(words) :])], "tag": "NOUN"})
    types = types.assign(word_class=np.where(n % 4, "open", "closed"), length=2 + n % 7)
    types = types.assign(frequency=np.resize(FREQUENCIES, len(n)), occurrences=8, chance=chance)
    rows = [types.assign(step=step, surprisal=curves[:, i]) for i, step in enumerate(steps)]
    tables = {"probes/words.jsonl": pd.concat(rows), "summary.json": {"kind": "training"}}
    return tables | derived(Tables(tables))


def planted(chance=15.0, noise=0.0):
    curves = sigmoid(np.log(STEPS + 1e-9), chance, 4, np.log(MIDDLES)[:, None], 2)
    return curves + np.random.default_rng(0).normal(0, noise, curves.shape)


@pytest.mark.parametrize("chance", [15.0, 45.0], ids=["one token", "three"])
def test_planted_curves_give_back_their_steps(chance, legible):
    tables = run_of(planted(chance, noise=0.05), chance=chance)
    np.testing.assert_allclose(tables["acquisition.csv"]["learned_at"], MIDDLES, rtol=0.06)
    said = findings(tables, "acquisition")
    assert said["words_learned"].step == pytest.approx(np.median(MIDDLES), rel=0.03)
    assert said["acquisition_frequency_r_squared"].value > 0.99
    assert said["acquisition_frequency_r_squared"].clear
    legible({plot.name: figure for plot, _, figure in contents(tables).figures()})


def test_the_step_is_where_scipys_fit_is_halfway_from_chance_and_not_from_its_start():
    curves, x = planted(17.0, noise=0.4)[::20], np.log1p(STEPS)
    for curve, step in zip(curves, run_of(curves)["acquisition.csv"]["learned_at"], strict=True):
        fit, halfway = curve_fit(sigmoid, x, curve, (15, 4, 5, 1))[0], (15 + curve.min()) / 2
        crossing = brentq(lambda at: sigmoid(at, *fit) - halfway, 0, 10)  # noqa: B023
        assert step == pytest.approx(np.expm1(crossing), rel=1e-3)


def test_a_word_that_does_not_fall_from_chance_has_no_step():
    curves = planted()
    curves[-4:] = 15 + 0 * curves[0], 30 - curves[0], curves[0] + 12, curves[0] / 4
    words = run_of(curves)["acquisition.csv"]
    assert list(words["outcome"][-5:]) == ["learned", *["does not fall"] * 3, "known at the start"]
    assert words["learned_at"][-4:].isna().all()


@pytest.mark.parametrize("seed", range(5))
def test_untrained_snapshots_learn_no_word(seed):
    tables = run_of(np.random.default_rng(seed).normal(15, 1.5, (200, len(STEPS))))
    assert set(tables["acquisition.csv"]["outcome"]) == {"does not fall"}
    assert [each.clear for each in findings(tables, "acquisition").values()] == [False]


def test_no_step_is_stated_without_step_0_and_none_is_fitted_to_three_snapshots():
    tables = run_of(planted()[:, 1:], STEPS[1:])
    assert tables["acquisition.csv"]["learned_at"].notna().all()
    assert not any(each.clear or each.step for each in findings(tables, "acquisition").values())
    assert run_of(planted()[:, ::7], STEPS[::7])["acquisition.csv"]["learned_at"].isna().all()


def test_planted_effects_of_length_and_class_are_found():
    words = run_of(planted())["acquisition.csv"]
    noise = np.random.default_rng(0).normal(0, 0.05, 200)
    effects = 0.1 * words["length"] - 0.5 * (words["word_class"] == "closed") + noise
    fit = regression(words.assign(learned_at=MIDDLES * np.exp(effects) - 1))
    misses = fit["slope"] - [-0.4 * np.log(10), 0.1, -0.5]
    assert (misses.abs() < 3 * fit["error"]).all() and fit["error"].max() < 0.01


@pytest.mark.parametrize("kind", ["word", "char", "gpt2", "gemma2"])
def test_a_words_surprisal_and_chance_are_sums_over_its_tokens(kind, make_model, make_hf):
    if kind in ("word", "char"):
        model = make_model(level=kind)
    else:  # Gemma caps its logits
        shape = {"num_key_value_heads": 2, "head_dim": 8} if kind == "gemma2" else {}
        model = lm_dynamics.load(*make_hf(kind, **shape), start_token="none")
    passage = Passage((Tokenizer().sentence("The orchard saw a orchard, and left."),), "", None)
    sampler = WordSampler([passage], model, ProbeSettings(min_occurrences=2), 1, 0)
    (word,) = ConcentrationProbe(sampler.draw({"orchard": 9}, None)).words(model).itertuples()
    text = passage.encoded(model)
    tokens = model.vocabulary.decode(text.ids)
    own = [
        t for n in (1, 4) for t in range(text.word_starts[n], text.word_ends[n]) if tokens[t] != " "
    ]
    bits = -model.log_probabilities(tokens)[np.array(own) - 1] / np.log(2)
    assert (len(own) > 2) == (kind != "word")
    assert word.surprisal == pytest.approx(bits.sum() / 2, rel=1e-4)
    assert word.chance == pytest.approx(len(own) / 2 * np.log2(len(model.vocabulary)))


def page_of(tables):
    return render_page(Frame("", "", [], []), contents(tables), {})


def test_the_look_up_is_bounded_and_left_out_of_a_copy_without_text():
    curves = np.linspace(15, 4, 45) * np.ones((3300, 1))
    data = lookup(Tables(run_of(curves, range(45), words=["x" * 10_000]))).data
    assert np.shape(data["curves"]) == (3000, 40) and data["words"][0][0] == "w1"
    tables = run_of(planted(), words=["secret"])
    assert "secret" in page_of(tables) and "secret" not in page_of(without_text(tables, TABLES))


def test_a_reader_looks_up_a_word_and_it_stays_text(browser, awkward_tokens, tmp_path):  # noqa: F811
    tables = run_of(planted(), words=[*awkward_tokens, "River", "__proto__"])
    (path := tmp_path / "report.html").write_text(page_of(tables), "utf-8")
    page, problems = browser.new_context(offline=True, **PHONE).new_page(), []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.goto(f"{path.as_uri()}#word-acquisition")
    field, said = page.get_by_label("Word", exact=True), page.get_by_role("status")
    for row in tables["acquisition.csv"].head(len(awkward_tokens) + 2).itertuples():
        field.fill(row.word.lower())
        assert said.inner_text().startswith(f"{row.word} (")
        assert float(said.inner_text().split()[-1]) == pytest.approx(row.learned_at, abs=0.6)
    points = page.locator(".widget circle title").all_text_contents()
    assert [float(each.split()[0]) for each in points] == planted()[row.Index].round(1).tolist()
    field.fill("riv")
    assert "not among" in said.inner_text() and not page.locator(".widget svg").count()
    page.get_by_role("button", name="River").click()
    assert page.locator(".widget svg").count() == 1 and not page.locator(".widget img").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390 and not problems
