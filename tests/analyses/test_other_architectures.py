"""The map and ablation of transformers and state-space models, against plain `transformers`."""

import copy

import numpy as np
import pytest
import torch

import lm_dynamics
from lm_dynamics.analyses.timescales import curves
from lm_dynamics.core.errors import DataError, SettingError
from lm_dynamics.core.tables import write_tables
from tests.conftest import LITTLE_FUNCTION

EVERY_DISTANCE = {"function": None, "context_distances": [2, 16, 200]}


@torch.no_grad()
def first_block(model, ids):
    return model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0].numpy()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_curves_are_those_of_one_forward_pass_for_each_context(
    family, make_hf, analyse, monkeypatch
):
    monkeypatch.setattr(curves, "_FEW_INTACT_VALUES", 4 * 35 * 32)  # four trials at a time
    model, tokenizer = make_hf(family)
    tables = analyse(lm_dynamics.load(model, tokenizer), warmup=40)
    differences = []
    for trial in tables["trials.jsonl"].itertuples():
        assert (trial.prefix_ids[0], len(trial.prefix_ids)) == (tokenizer.eos_token_id, 41)
        assert {len(ids) for ids in trial.random_context_ids} == {len(trial.context_ids)}
        true, *others = (
            first_block(model, trial.prefix_ids + context + trial.shared_ids)[-35:]
            for context in (trial.context_ids, *trial.random_context_ids)
        )
        differences.append(np.abs(np.array(others) - true).mean(0))
    found = tables["curves.npz"]
    expected = np.mean(differences, 0) / found["deviation_0"]
    np.testing.assert_allclose(found["difference_0"], expected.T, atol=1e-4)


@pytest.mark.parametrize("condition", ["conjunction", "position", "sentence"])
def test_a_trial_has_the_tokens_that_the_tokenizer_gives_its_text(condition, make_hf, analyse):
    model, tokenizer = make_hf()
    tables = analyse(lm_dynamics.load(model, tokenizer), condition=condition, warmup=0)
    rows = zip(
        tables["trials.jsonl"].itertuples(), tables["stimuli.jsonl"].itertuples(), strict=True
    )
    for trial, text in rows:
        ids = trial.context_ids + trial.shared_ids
        assert ids == tokenizer(text.context + text.shared).input_ids[: len(ids)]
        for fed, other in zip(trial.random_context_ids, text.random_contexts, strict=True):
            read, other = tokenizer.decode(fed), other.rstrip()
            assert read.endswith(f" {other}") or other.endswith(read)
    words = [
        text.replace(",", " ,").replace(".", " .").split()
        for text in tables["stimuli.jsonl"].shared
    ]
    tokens = tokenizer(list(tables["stimuli.jsonl"].shared)).input_ids
    ratio = sum(map(len, tokens)) / sum(map(len, words))
    assert tables["summary.json"]["tokens_per_word"] == pytest.approx(ratio, rel=0.03)


def test_a_transformer_that_sees_only_its_last_tokens_shows_no_difference_beyond_them(
    make_hf, analyse
):
    """GPT-Neo has learned position embeddings, and here each block sees 4 tokens."""
    model = make_hf("gpt_neo", attention_types=[[["local"], 2]], window_size=4)
    tables = analyse(lm_dynamics.load(*model), conditions=["position", "sentence", "shuffled"])
    found = tables["curves.npz"] | tables["condition_curves.npz"]
    for condition in ("", "position_", "sentence_", "shuffled_"):
        for layer, reach in enumerate([3, 6]):
            shared = found[f"{condition}difference_{layer}"][:, 10:]
            assert shared[:, :reach].min() > 1e-3
            assert shared[:, reach:].max() < 1e-5


def test_a_difference_in_what_the_first_block_reads_is_refused(make_hf, analyse):
    model = lm_dynamics.load(*make_hf())
    model.network.model.transformer.drop.register_forward_hook(lambda _, x, y: y.cumsum(1))
    with pytest.raises(DataError, match="first block reads"):
        analyse(model)


def test_models_with_different_tokenisers_get_the_same_sentences(make_hf, analyse):
    a, b = (analyse(lm_dynamics.load(*m)) for m in (make_hf(), make_hf("llama", tokens=420)))
    assert a["summary.json"]["tokens_per_word"] > b["summary.json"]["tokens_per_word"] + 0.3
    assert a["stimuli.jsonl"].equals(b["stimuli.jsonl"])


def test_saved_stimuli_give_the_same_map_again(make_hf, analyse, tmp_path):
    model = lm_dynamics.load(*make_hf())
    write_tables(tmp_path, first := analyse(model, condition="position"))
    again = analyse(model, condition="stimuli", stimuli=str(tmp_path / "stimuli.jsonl"))
    assert again["trials.jsonl"].equals(first["trials.jsonl"])


@pytest.mark.parametrize(
    ("site", "layer", "held"), [("block", 1, None), ("block", 0, "zero"), ("mlp", 1, None)]
)
def test_ablated_units_are_held_at_their_mean_or_at_zero(site, layer, held, make_hf, analyse):
    model, tokenizer = make_hf()
    settings = {"site": site, "layer": layer, "ablate": [1, 5], "ablate_to": held}
    tables = analyse(lm_dynamics.load(model, tokenizer), **settings)
    prefix = tables["trials.jsonl"].prefix_ids[0]
    values = torch.tensor(tables["curves.npz"][f"mean_{layer}"][[1, 5]]) * (held is None)
    rows = [prefix + tokenizer.convert_tokens_to_ids(row) for row in tables["passages.jsonl"]]

    @torch.no_grad()
    def mean_score():
        ids = torch.tensor(rows)
        scores = model(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])
        return scores[:, len(prefix) :].mean().item()

    def hold(module, inputs, output):
        (output if isinstance(output, torch.Tensor) else output[0])[:, len(prefix) :, [1, 5]] = (
            values
        )

    intact, block = mean_score(), model.transformer.h[layer]
    (block.mlp.act if site == "mlp" else block).register_forward_hook(hold)
    found = tables["ablation.csv"].set_index("tokens").delta_log_p
    assert found["all"] == pytest.approx(mean_score() - intact, abs=1e-5)
    assert abs(found["all"]) > 1e-4
    assert "final" in found
    assert tables["summary.json"]["widths"] == [24 if site == "mlp" else 16] * 2


def test_warm_up_and_passages_shrink_to_fit_the_context(make_hf, analyse):
    model = lm_dynamics.load(*make_hf(max_position_embeddings=96))
    summary = analyse(model, connectivity=True, untrained=True, **EVERY_DISTANCE)["summary.json"]
    assert (summary["warmup_tokens"], summary["ablation"]["passage_tokens"]) == (21, 75)
    assert list(summary["ablation"]["groups"]) == ["slowest"]
    for said in (
        "warm-up has 20 tokens",
        "context of this model is short",
        "connectivity stage was left out",
    ):
        assert any(said in note for note in summary["notes"])
    with pytest.raises(SettingError, match=r"at most 32 tokens.*\n.*shared_words"):
        analyse(lm_dynamics.load(*make_hf(max_position_embeddings=32)))


def test_a_site_that_the_model_lacks_is_refused(make_hf, analyse):
    with pytest.raises(SettingError, match=r"analysis.site=cell.*\n.*mlp, block"):
        analyse(lm_dynamics.load(*make_hf()), site="cell")


def test_a_series_is_mapped_and_its_faulty_snapshots_are_named(make_hf, small, toy_text, tmp_path):
    model, tokenizer = make_hf()
    tokenizer.save_pretrained(tmp_path)
    for step, scale in {1: 1, 2: 1, 3: 9, 4: 0.9}.items():
        snapshot = copy.deepcopy(model)
        snapshot.transformer.ln_f.weight.data *= scale
        snapshot.save_pretrained(tmp_path / f"checkpoint-{step}")
    text, settings = toy_text / "story-00.txt", small(**LITTLE_FUNCTION).model_dump()
    results = lm_dynamics.analyze(tmp_path, text, **settings)
    alone = lm_dynamics.analyze(tmp_path / "checkpoint-2", text, **settings)
    assert results.over_training.step.unique().tolist() == [1, 2, 3, 4]
    np.testing.assert_allclose(results.over_training.query("step == 2").area, alone.units.area)
    warnings = "\n".join(results.summary["warnings"])
    assert "checkpoint-1 (step 1) and checkpoint-2 (step 2) have identical weights" in warnings
    assert "checkpoint-3 (step 3) has a loss" in warnings
    assert warnings.count("has a loss") == 1
