import numpy as np
import pytest
import torch

import lm_dynamics
from lm_dynamics.analyses.context import heads
from lm_dynamics.analyses.context.heads_report import SECTION
from lm_dynamics.api.results import Results
from lm_dynamics.pipeline.stages import run_stages
from lm_dynamics.text.reading import parse_text, read_text


@pytest.fixture(scope="module")
def measure(make_job, small, toy_documents):
    def run(model, documents=toy_documents[:4], **settings):
        job = make_job(model, documents, small(**{"head_passages": 4} | settings))
        return Results(run_stages([heads.HeadGains()], job)), job.material.text

    return run


@torch.no_grad()
def hooked_losses(model, passages, projection=None, dimensions=None, value=0.0):
    """The last 64 tokens' mean loss, after the whole passage and in blocks of 16 after 16."""

    def hold(_, inputs):
        inputs[0][:, 1:, dimensions] = value

    def loss(rows, targets):
        ids = torch.tensor(np.pad(rows, [(0, 0), (1, 0)]))  # the start token is 0
        scores = model(ids).logits[:, -targets - 1 : -1].log_softmax(2)
        return -scores.gather(2, ids[:, -targets:, None]).mean().item()

    handles = [projection.register_forward_pre_hook(hold)] if projection else []
    cut = np.vstack([passages[:, n - 16 : n + 16] for n in (96, 112, 128, 144)])
    losses = loss(passages, 64), loss(cut, 16)
    for handle in handles:
        handle.remove()
    return losses


def test_each_heads_gain_is_that_of_a_plain_loop_of_hooks(make_hf, measure):
    theirs, tokenizer = make_hf(num_attention_heads=4)
    results, text = measure(lm_dynamics.load(theirs, tokenizer), warmup=20)
    screened, fresh = np.split(text.passages(8, 160, "head gains"), 2)
    assert results.head_gains["leader"].sum() == 5 and len(results.head_gains) == 8
    for row in results.head_gains.itertuples():
        projection, seen = theirs.transformer.h[row.layer].attn.c_proj, []
        with projection.register_forward_pre_hook(lambda _, x: seen.append(x[0])), torch.no_grad():  # noqa: B023
            theirs(torch.tensor([[*text.warmup, *passage] for passage in text.sample]))
        dimensions = slice(4 * row.unit, 4 * row.unit + 4)
        mean = seen[0][:, len(text.warmup) :, dimensions].mean((0, 1))
        passages = fresh if row.leader else screened
        whole, cut = hooked_losses(theirs, passages)
        held_whole, held_cut = hooked_losses(theirs, passages, projection, dimensions, mean)
        expected = cut - whole, held_cut - held_whole, held_whole - whole
        assert (row.gain, row.held_gain, row.loss_increase) == pytest.approx(expected, abs=1e-5)
    assert results.head_gains["loss_increase"].abs().max() > 1e-3
    # This model is untrained.
    assert results.head_gains["share"].isna().all() and not results.head_gains["confirmed"].any()
    (finding,) = SECTION.findings(results)
    assert not finding.clear and finding.lead is None and not finding.units


@pytest.mark.parametrize(("full_screen", "passages"), [(1e9, {8: 12}), (1, {4: 2, 8: 10})])
def test_a_planted_head_that_recalls_the_words_so_far_has_the_whole_gain(
    make_hf, measure, monkeypatch, full_screen, passages
):
    """Head 2 of layer 1 averages the context's embeddings. Each stretch of text has its words."""
    monkeypatch.setattr(heads, "_FULL_SCREEN", full_screen)
    shape = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 3}
    theirs, tokenizer = make_hf(initializer_range=1e-3, **shape)
    words = [token for token in sorted(tokenizer.vocab) if token[0] == "Ġ" and token[1:].isalpha()]
    words, rng, body = words[:32], np.random.default_rng(0), theirs.transformer
    with torch.no_grad():
        body.wte.weight[tokenizer.convert_tokens_to_ids(words), 64:96] = torch.eye(32)[: len(words)]
        body.h[1].attn.c_attn.weight[64:96, 320:352] = torch.eye(32)
        body.h[1].attn.c_proj.weight[64:96, 64:96] = 30 * torch.eye(32)
        body.ln_f.weight.fill_(2)
    topics = [rng.choice(words, 10, replace=False) for _ in range(6)]
    lines = [" ".join(w[1:] for w in rng.choice(t, 40)) + "." for t in topics for _ in range(16)]
    model = lm_dynamics.load(theirs, tokenizer)
    documents = parse_text("\n\n".join(lines), model.tokenizer)
    results, _ = measure(model, documents, head_passages=8, ablate_to="zero")
    rows = results.head_gains.set_index(["layer", "unit"])
    assert rows["passages"].value_counts().to_dict() == passages
    assert rows.index[rows["confirmed"]].tolist() == [(1, 2)]
    assert rows["share"][1, 2] == pytest.approx(1, abs=0.05)
    assert rows["share"].drop((1, 2)).abs().max() < 0.02
    for order_gain in (0.0, 1.0):  # a model that ignores order may have learned nothing
        results["summary.json"]["order_gain"] = order_gain
        (finding,) = SECTION.findings(results)
        assert (finding.clear, finding.kind, finding.units) == (order_gain > 0, "head", [(1, 2)])


def test_a_shares_interval_holds_the_true_share_19_times_in_20():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        gains = rng.gamma(4, 0.1, 32)
        both = np.stack([gains, 0.6 * gains + rng.normal(0, 0.1, 32)])
        row = heads._rows(np.stack([np.zeros_like(both), both], 2)).iloc[0]
        covered.append(row["ci_low"] < 0.4 < row["ci_high"])
    assert 0.91 < np.mean(covered) < 0.99


def test_a_short_context_gives_shorter_passages_and_channels_get_a_note(make_hf, measure):
    results, _ = measure(lm_dynamics.load(*make_hf(max_position_embeddings=64)))
    assert results.summary["head_gains"]["cut"] == [5, 9]
    results, _ = measure(lm_dynamics.load(*make_hf("mamba")))
    assert "head_gains" not in results and "64 channels" in results.about.notes[-1]


@pytest.mark.parametrize("attention", [0, 1])
def test_a_hybrid_with_channels_has_the_gains_of_its_attention_heads(make_hf, measure, attention):
    shape = {"attn_layer_period": 2, "attn_layer_offset": attention, "num_key_value_heads": 2}
    shape |= {"num_experts": 1, "num_experts_per_tok": 1, "mamba_d_state": 4}
    results, _ = measure(lm_dynamics.load(*make_hf("jamba", **shape)))
    assert results.head_gains[["layer", "unit"]].values.tolist() == [[attention, 0], [attention, 1]]
    assert "32 channels" in results.about.notes[-1]


@pytest.mark.slow
def test_pythias_gain_needs_head_2_of_layer_2_most(measure, shared_data):
    """On 128 passages, zeroing it takes 31% of the gain."""
    model = lm_dynamics.load("hf:EleutherAI/pythia-14m")
    documents = read_text(shared_data / "anna_karenina.txt", model.tokenizer)
    results, _ = measure(model, documents, head_passages=32, ablate_to="zero")
    (finding,) = SECTION.findings(results)
    assert finding.clear and finding.units[0] == (2, 2) and finding.ci_low < 0.31 < finding.ci_high
