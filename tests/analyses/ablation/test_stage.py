from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from lm_dynamics.analyses.ablation.stage import token_weights
from lm_dynamics.core.errors import SettingError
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
    few = {"passages": 3, "matched_groups": 2, "random_groups": 2}
    tables = analyse(model, ablate=[1, 4], layer=layer, warmup=warmup, **few)
    passages, (read_first,) = tables["passages.jsonl"], tables["warmup.jsonl"]
    assert any("<unk>" in passage for passage in passages)

    def probabilities(tokens, units):
        read = read_slowly(model, tokens, read_first, layer, units)[1]
        return read[np.arange(len(tokens) - 1), model.vocabulary.encode(tokens[1:])]

    intact = [probabilities(tokens, ()) for tokens in passages]
    draws = tables["ablation_draws.csv"]
    counts = draws.groupby("kind").draw.nunique().to_dict()
    assert counts == {"group": 3, "random": 3, "matched": 2, "fixed": 2}
    for (kind, draw, units), rows in draws.groupby(["kind", "draw", "units"]):
        number = 0 if kind in ("matched", "fixed") else draw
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
    few = {"passages": 12, "matched_groups": 9, "ranking_tokens": None}
    tables = analyse(lively(widths=(20,)), ablate=[3, 17], **few)
    assert tables["ablation.csv"].tokens.tolist() == ["all", "final"]
    for row in tables["ablation.csv"].itertuples():
        draws = tables["ablation_draws.csv"].query("tokens == @row.tokens")
        group, fresh, matched, fixed = (
            draws[draws.kind == kind] for kind in ("group", "random", "matched", "fixed")
        )
        assert [*map(len, (group, fresh, matched, fixed)), row.matched_passages] == [
            12,
            12,
            9,
            99,
            2,
        ]
        assert not {"3", "17"} & set(" ".join(fresh.units).split())
        assert row.delta_p == pytest.approx(group.delta_p.mean())
        assert row.random_delta_p == pytest.approx(fresh.delta_p.mean())
        assert row.t == pytest.approx(stats.ttest_ind(group.delta_p, fresh.delta_p).statistic)
        assert row.subset_delta_p == pytest.approx(group.delta_p[:2].mean(), abs=1e-8)
        assert row.rank == 1 + (matched.delta_p <= row.subset_delta_p).sum()
        assert row.fixed_rank == 1 + (fixed.delta_p <= row.subset_delta_p).sum()
        assert (row.rank_p, row.fixed_p) == (row.rank / 10, row.fixed_rank / 100)
        assert row.verdict.startswith("no more") == (row.fixed_rank > 5)


def test_stopping_early_changes_no_verdict_and_reads_the_same_groups(analyse, lively):
    model, read = lively(widths=(20,)), set()
    for units in ([3, 17], [0, 1], [5, 6]):
        asked = {"ablate": units, "enabled": False, "passages": 2, "matched_groups": 0}
        quick, whole = (analyse(model, **asked, ranking_tokens=n) for n in (4000, None))
        assert quick["ablation.csv"].verdict.tolist() == whole["ablation.csv"].verdict.tolist()
        for row in quick["ablation.csv"].itertuples():
            draws = whole["ablation_draws.csv"].query("kind == 'fixed' and tokens == @row.tokens")
            harms = draws.delta_p.to_numpy()[: row.fixed_groups] <= row.subset_delta_p + 1e-9
            assert row.fixed_rank == 1 + harms.sum()
            assert row.fixed_groups == 99 or row.fixed_rank > 5
            read.add(row.fixed_groups)
    assert min(read) == 20


def test_a_shortlist_leaves_the_groups_own_effects_exact(analyse, knowing, monkeypatch):
    model, asked = knowing(32), {"ablate": [0, 1, 2, 3], "enabled": False, "passages": 2}
    exact = analyse(model, **asked)
    for name in ("_FEWEST_WORDS", "_MOST_WORDS"):
        monkeypatch.setattr(f"lm_dynamics.models.shortlist.{name}", 12)
    quick = analyse(model, **asked)
    words = [each["summary.json"]["ablation"]["ranking_words"] for each in (exact, quick)]
    assert words[0] is None and words[1] < len(model.vocabulary)
    same = ["delta_p", "ci_low", "random_delta_p", "subset_delta_p", "fixed_rank", "verdict"]
    pd.testing.assert_frame_equal(quick["ablation.csv"][same], exact["ablation.csv"][same])
    assert (quick["ablation.csv"].fixed_delta_p != exact["ablation.csv"].fixed_delta_p).all()


def test_a_sample_holds_every_final_token_and_gives_the_mean_over_all_tokens(lively, toy_documents):
    model = lively()
    passage = model.codec.encode(toy_documents).ids[None, :600]
    values, rng = np.random.default_rng(0).normal(size=600), np.random.default_rng(1)
    is_final = np.append(passage[0, 1:] == model.vocabulary.encode(["."])[0], False)
    values[is_final] += 5
    samples = [token_weights(model, passage, 0.1, rng) for _ in range(400)]
    assert all(np.array_equal(each["final"][0] > 0, is_final) for each in samples)
    assert np.count_nonzero(samples[0]["all"]) == is_final.sum() + np.ceil(
        (599 - is_final.sum()) / 10
    )
    means = [each["all"][0] @ values for each in samples]
    assert np.mean(means) == pytest.approx(values[1:].mean(), abs=3 * stats.sem(means))


@pytest.fixture(scope="module")
def knowing(lively, toy_documents):
    """Units 0 to 3 are always nearly on, and together give each word its frequency."""

    def make(width):
        model = lively(widths=(width,))
        counts = np.bincount(model.codec.encode(toy_documents).ids, minlength=len(model.vocabulary))
        with torch.no_grad():
            model.network.cells[0].rnn.bias_ih_l0.view(4, width)[:, :4] = torch.tensor(
                [20, -20, 20, 3]
            )[:, None]
            recurrent = model.network.cells[0].rnn.weight_hh_l0.view(4, width, width)
            recurrent.copy_(recurrent[..., :1].clone())  # every unit has the same outgoing norm
            model.network.decoder.weight.mul_(0.002)[:, :4] = torch.tensor(
                np.log1p(counts)[:, None] / 4
            )
        return model

    return make


@pytest.mark.parametrize("width", [32, 128, 650])
def test_a_planted_group_gets_both_verdicts_and_an_idle_one_neither(analyse, knowing, width):
    model, default = knowing(width), {"matched_groups": 20, "passages": 1, "passage_tokens": 60}
    planted, idle = (
        analyse(model, ablate=units, enabled=False, **default)["ablation.csv"].iloc[0]
        for units in ([0, 1, 2, 3], [10, 14, 21, 30])
    )
    assert (planted.fixed_rank, planted.verdict) == (1, "hurts more than random groups")
    assert (planted.matched_groups, planted.matched_verdict) == (
        99,
        "hurts more than matched groups",
    )
    assert idle.verdict == "no more than random groups"
    assert idle.matched_groups < 99 and idle.matched_verdict != "hurts more than matched groups"


@pytest.mark.parametrize("spaces", ["between_words", "original"])
def test_a_character_models_final_token_is_the_last_letter(lively, spaces):
    model = lively(level="char")
    model = replace(model, tokenizer=replace(model.tokenizer, spaces=spaces))
    ids = model.codec.encode(
        parse_text("The farmer saw a horse. A doctor left.", model.tokenizer)
    ).ids
    final = token_weights(model, ids[None], 1, np.random.default_rng(0))["final"][0]
    assert model.vocabulary.decode(ids[final > 0]) == ["e", "t"]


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


def test_a_text_too_short_for_a_map_still_has_its_named_units_ablated(analyse, lively):
    model = lively()
    documents = parse_text("The farmer saw the river. " * 40, model.tokenizer)
    tables = analyse(model, documents, require_map=False, connectivity=True, ablate=[1])
    assert "units.csv" not in tables and set(tables["ablation.csv"].group) == {"named"}


def test_a_unit_that_the_layer_lacks_is_refused(analyse, lively):
    with pytest.raises(
        SettingError, match=r"(?s)unit 9, but layer 1 has units 0 to 8.*analysis\.layer"
    ):
        analyse(lively(widths=(12, 9)), ablate=[1, 9])
