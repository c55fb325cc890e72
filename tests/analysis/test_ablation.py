from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from lm_dynamics.analysis.ablation import verdict
from lm_dynamics.measures.statistics import match_achieved, matched_groups
from lm_dynamics.text.reading import parse_text
from lm_dynamics.text.vocabulary import Vocabulary


@pytest.mark.parametrize(
    ("cell", "widths", "layer", "warmup"),
    [("lstm", (7, 9), 1, 0), ("lstm", (5, 9, 6), 1, 4), ("gru", (9, 6), 0, 4)],
)
def test_ablation_equals_a_token_at_a_time_loop(
    analyse, lively, read_slowly, cell, widths, layer, warmup
):
    model = lively(cell, widths)
    renamed = [token if token != "old" else "unused" for token in model.vocabulary.tokens]
    model = replace(model, vocabulary=Vocabulary(renamed))
    tables = analyse(model, ablate=[1, 4], layer=layer, warmup=warmup, passages=3, matched_groups=2)
    passages, (read_first,) = tables["passages.jsonl"], tables["warmup.jsonl"]
    assert any("<unk>" in passage for passage in passages)

    def probabilities(tokens, units):
        found = read_slowly(model, tokens, read_first, layer, units)[1]
        return found[np.arange(len(tokens) - 1), model.vocabulary.encode(tokens[1:])]

    intact = [probabilities(tokens, ()) for tokens in passages]
    draws = tables["ablation_draws.csv"]
    assert draws.groupby("kind").draw.nunique().to_dict() == {"group": 3, "random": 3, "matched": 2}
    for (kind, draw, units), rows in draws.groupby(["kind", "draw", "units"]):
        number = 0 if kind == "matched" else draw
        tokens, before = np.array(passages[number]), intact[number]
        after = probabilities(passages[number], [int(unit) for unit in units.split()])
        known = tokens[1:] != "<unk>"
        masks = {"all": known, "final": known & np.append(tokens[2:] == ".", False)}
        assert sorted(rows.tokens) == ["all", "final"]
        for row in rows.itertuples():
            mask = masks[row.tokens]
            assert row.delta_p == pytest.approx((after - before)[mask].mean(), abs=1e-7)
            assert row.delta_log_p == pytest.approx(np.log(after / before)[mask].mean(), abs=1e-5)


def test_the_statistics_follow_from_the_draws(analyse, lively):
    tables = analyse(lively(widths=(20,)), ablate=[3, 17], passages=12, matched_groups=9)
    assert tables["ablation.csv"].tokens.tolist() == ["all", "final"]
    for row in tables["ablation.csv"].itertuples():
        draws = tables["ablation_draws.csv"].query("tokens == @row.tokens")
        own, fresh, fixed = (draws[draws.kind == k] for k in ("group", "random", "matched"))
        assert (len(own), len(fresh), fixed.units.nunique(), row.matched_passages) == (12, 12, 9, 2)
        assert not {"3", "17"} & set(" ".join([*fresh.units, *fixed.units]).split())
        assert row.delta_p == pytest.approx(own.delta_p.mean())
        assert row.random_delta_p == pytest.approx(fresh.delta_p.mean())
        assert row.t == pytest.approx(stats.ttest_ind(own.delta_p, fresh.delta_p).statistic)
        assert row.rank == 1 + (fixed.delta_p <= own.delta_p[:2].mean()).sum()
        assert (row.rank_p, row.verdict) == (row.rank / 10, "inconclusive")


def test_matched_groups_have_the_norms_of_the_group():
    rng = np.random.default_rng(0)
    norms = rng.lognormal(size=300)
    typical, largest = np.argsort(norms)[[40, 150, 240]].tolist(), np.argsort(norms)[-3:].tolist()
    matched = matched_groups(typical, norms, 100, rng)
    assert len({tuple(group) for group in matched}) == 100
    assert match_achieved(typical, matched, norms) == pytest.approx((1, 0), abs=0.05)
    ratio, gap = match_achieved(largest, matched_groups(largest, norms, 100, rng), norms)
    assert ratio < 0.8
    assert gap > 1


def test_matched_groups_scatter_almost_as_independent_ones_do():
    rng = np.random.default_rng(0)
    norms, effects = rng.uniform(size=650), rng.normal(size=(650, 2000))
    group = list(range(10))
    matched = effects[np.array(matched_groups(group, norms, 100, rng))].sum(1)
    # With no true effect; five stand-ins for each unit would give 9%.
    assert ((matched <= effects[group].sum(0)).sum(0) < 5).mean() < 0.07


def test_a_character_model_that_reads_a_space_before_a_full_stop_is_told_so(analyse, lively):
    model = lively(level="char")
    model = replace(model, tokenizer=replace(model.tokenizer, spaces="between_words"))
    notes = analyse(model, ablate=[1], passage_tokens=400)["summary.json"]["notes"]
    assert any("a space before every full stop" in note for note in notes)


@pytest.mark.parametrize(
    ("groups", "gap", "p", "expected"),
    [
        (100, 0.1, 0.01, "hurts more than matched groups"),
        (100, 0.1, 0.3, "no more than matched groups"),
        (100, 0.9, 0.01, "inconclusive"),
        (99, 0.1, 0.01, "inconclusive"),
    ],
)
def test_a_verdict_needs_a_hundred_groups_and_a_close_match(groups, gap, p, expected):
    assert verdict(groups, gap, p) == expected


@pytest.mark.filterwarnings("error")
def test_a_group_of_most_of_its_layer_has_no_baseline(analyse, lively):
    tables = analyse(lively(), ablate=[0, 1, 2, 3, 4])
    row = tables["ablation.csv"].iloc[0]
    assert row[["random_delta_p", "t", "rank"]].isna().all()
    assert abs(row.delta_p) > 0
    assert any("no random baseline" in note for note in tables["summary.json"]["notes"])


def test_a_short_text_gives_shorter_passages_that_start_sentences(analyse, lively):
    tables = analyse(lively(), ablate=[1], passages=100, passage_tokens=1000)
    passages = tables["passages.jsonl"]
    assert 10 <= len(passages) < 100
    assert {passage[0] for passage in passages} <= {"The", "A"}
    assert any(f"{len(passages)} passages of" in note for note in tables["summary.json"]["notes"])


def test_passages_come_from_the_ablation_text(analyse, lively, tmp_path):
    model, text = lively(), "The farmer saw the river near a house\n\n" * 80
    (tmp_path / "other.txt").write_text(text)
    tables = analyse(model, ablate=[1], ablation_text=str(tmp_path / "other.txt"))
    words = {*parse_text(text, model.tokenizer)[0].sentences[0].words, "<eos>"}
    assert {token for passage in tables["passages.jsonl"] for token in passage} == words
    assert tables["ablation.csv"].tokens.tolist() == ["all"]
    assert any("no full stop" in note for note in tables["summary.json"]["notes"])
