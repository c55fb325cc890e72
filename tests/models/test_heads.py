"""Heads, their gates and their patterns, against readings that are written out here."""

import copy
import gc
import weakref
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lm_dynamics
from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.contrasts import margins
from lm_dynamics.models.pairs import PairSet, find_donors, patched
from lm_dynamics.models.protocol import Network, gathered
from lm_dynamics.models.units import Directions, Site, holding
from tests.models.test_contract import close, random_rows

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
SCAN = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
MAMBA2 = {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 4}
SHAPES = {
    "llama": GROUPED | {"head_dim": 6},
    "mamba2": MAMBA2 | {"time_step_limit": (0.01, 0.5)},
    "falcon_h1": GROUPED | SCAN | {"mamba_d_ssm": 32, "head_dim": 4},
    "nemotron_h": GROUPED
    | {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3, "head_dim": 4, "n_groups": 1}
    | {"mamba_num_heads": 2, "mamba_head_dim": 16, "ssm_state_size": 4, "chunk_size": 4},
    "mistral": GROUPED | {"sliding_window": 3},
}
# Bloom has no fused kernel. Mamba-1's channels, like attention's heads, go straight to a map.
PROJECTIONS = {
    "gpt2": "h.{}.attn.c_proj",
    "gpt_neox": "layers.{}.attention.dense",
    "llama": "layers.{}.self_attn.o_proj",
    "bloom": "h.{}.self_attention.dense",
    "mamba": "layers.{}.mixer.out_proj",
}
TEXT = "The old farmer saw a horse"


@pytest.fixture(scope="module")
def pair(make_hf):
    """Our model of a family, and the module that it was copied from."""

    @cache
    def make(family):
        theirs, tokenizer = make_hf(family, **SHAPES.get(family, {}))
        return lm_dynamics.load(theirs, tokenizer), theirs.requires_grad_(False)

    return make


def columns(model, family, layer):
    """The output projection's weight, as (width, what it reads)."""
    projection = model.base_model.get_submodule(PROJECTIONS[family].format(layer))
    return projection.weight if isinstance(projection, nn.Linear) else projection.weight.T


def plain_scores(model, row):
    logits = model(torch.tensor([row]), use_cache=False).logits[0, :-1]
    return logits.log_softmax(1)[range(len(row) - 1), row[1:]]


def seen(model, name, row):
    """What a module reads, and what it gives."""
    calls = []
    module = model.base_model.get_submodule(name)
    with module.register_forward_hook(lambda _, x, y: calls.append((x[0][0], y[0]))):
        model(torch.tensor([row]), use_cache=False)
    return calls[0]


@pytest.mark.parametrize("family", PROJECTIONS)
def test_a_silenced_head_is_one_whose_columns_of_the_projection_are_zero(pair, family):
    (model, theirs), (good, bad) = pair(family), random_rows(9, 6)
    network, bad[0] = model.network, good[0]
    spaces = [network.space(Site(layer, "head")) for layer in (0, 1)]
    assert spaces[0].count == {"llama": 4, "mamba": 32}.get(family, 2)
    variants, size = [{0: [1]}, {1: [0]}, {}, {0: [0], 1: [1]}], spaces[0].size
    held = holding([{spaces[layer]: units for layer, units in v.items()} for v in variants])
    scores = network.score([good] * 4, [[2, 8]] * 4, interventions=held)[:, [2, 8]]
    swept = margins(network, [(np.array(good), np.array(bad))], held)[:, 0]
    for variant, some, margin in zip(variants, scores, swept, strict=True):
        cut = copy.deepcopy(theirs)
        for layer, (head,) in variant.items():
            columns(cut, family, layer)[:, head * size : (head + 1) * size] = 0
        expected = plain_scores(cut, good)
        close(some, expected[[1, 7]])
        close(torch.tensor(margin).float(), expected.sum() - plain_scores(cut, bad).sum())
    tokens = model.vocabulary.decode(good)
    close(torch.tensor(model.log_probabilities(tokens, variant, site="head")), expected)
    words = model.surprisal([TEXT], variant, boundary=False, site="head")
    ids = [0, *model.vocabulary.encode(model.tokenize(TEXT)).tolist()]
    close(torch.tensor(-words.surprisal.sum() * np.log(2)).float(), plain_scores(cut, ids).sum())
    norms = [part.norm() for part in columns(theirs, family, 1).split(size, 1)]
    np.testing.assert_allclose(network.outgoing_norms(spaces[1].site), norms, rtol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "bloom", "mistral", "falcon_h1"])
def test_patterns_are_those_that_transformers_returns(pair, family):
    (model, theirs), rows = pair(family), random_rows(4, 7)
    eager = copy.deepcopy(theirs)
    eager.set_attn_implementation("eager")
    patterns = list(model.network.attention(rows))
    assert sorted(each.layer for each in patterns) == [0, 1]
    for layer, numbers, weights in patterns:
        for row, pattern in zip(numbers.tolist(), weights, strict=True):
            output = eager(torch.tensor([rows[row]]), output_attentions=True, use_cache=False)
            close(pattern, F.pad(output.attentions[layer][0], (0, 7 - len(rows[row])) * 2))


def test_a_grouped_head_is_its_pattern_times_its_groups_values(pair):
    (model, theirs), (row,) = pair("llama"), random_rows(8)
    values = seen(theirs, "layers.1.self_attn.v_proj", row)[1].view(8, 2, 6)
    (pattern,) = (each.weights[0] for each in model.network.attention([row]) if each.layer == 1)
    expected = torch.stack([pattern[head] @ values[:, head // 2] for head in range(4)], 1)
    close(torch.tensor(model.states(model.vocabulary.decode(row))[1]["head"]), expected)


def convolved(mixer, x):
    return F.silu(mixer.conv1d(x.T[None])[0, :, : len(x)].T)


def test_mamba2_heads_and_keep_rates_are_those_of_a_scan_token_by_token(pair):
    (model, theirs), (row,) = pair("mamba2"), random_rows(11)
    mixer, state, outputs = theirs.base_model.layers[1].mixer, torch.zeros(4, 8, 4), []
    _, inputs, steps = seen(theirs, "layers.1.mixer.in_proj", row)[1].split([32, 48, 4], 1)
    steps = F.softplus(steps + mixer.dt_bias).clamp(0.01, 0.5)
    kept = torch.exp(-steps * mixer.A_log.exp())
    for x, step, keep in zip(convolved(mixer, inputs), steps, kept, strict=True):
        x, (b, c) = x[:32].view(4, 8), x[32:].view(2, 2, 4).repeat_interleave(2, 1)
        state = keep[:, None, None] * state + (step[:, None] * x)[:, :, None] * b[:, None]
        outputs.append((state * c[:, None]).sum(2) + mixer.D[:, None] * x)
    states = model.states(model.vocabulary.decode(row))[1]
    close(torch.tensor(states["head"]), torch.stack(outputs))
    close(torch.tensor(states["forget"]), kept)


def test_a_mamba_channel_keeps_what_its_slowest_state_keeps(make_hf):
    (theirs, tokenizer), (row,) = make_hf("mamba"), random_rows(9)
    mixer = theirs.requires_grad_(False).base_model.layers[1].mixer
    mixer.A_log.normal_(generator=torch.Generator().manual_seed(0))
    low_rank = seen(theirs, "layers.1.mixer.x_proj", row)[1][:, : mixer.time_step_rank]
    kept = torch.exp(-F.softplus(mixer.dt_proj(low_rank))[..., None] * mixer.A_log.exp())
    model = lm_dynamics.load(theirs, tokenizer)
    close(torch.tensor(model.states(model.vocabulary.decode(row))[1]["forget"]), kept.amax(2))


def test_a_mamba2_head_is_held_before_the_norm_that_mixes_heads(pair):
    (model, theirs), (row,) = pair("mamba2"), random_rows(9)
    free = (torch.arange(32) // 8 != 2).float()
    norm = theirs.base_model.layers[0].mixer.norm
    with norm.register_forward_pre_hook(lambda _, x: (x[0] * free, x[1])):
        expected = plain_scores(theirs, row)
    scores = model.log_probabilities(model.vocabulary.decode(row), {0: [2]}, site="head")
    close(torch.tensor(scores), expected)
    assert (expected - plain_scores(theirs, row)).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "reader"),
    [("llama", "layers.0.self_attn.o_proj"), ("mamba2", "layers.0.mixer.norm")],
)
def test_a_patched_head_takes_the_donors_value_at_one_word(pair, family, reader):
    model, theirs = pair(family)
    sentences = {"good": TEXT, "bad": "The old farmer left", "donor": "A young horse"}
    good, bad, donor, common = (
        [0, *model.vocabulary.encode(model.tokenize(text)).tolist()]
        for text in (*sentences.values(), "The old farmer")
    )
    space, value = model.network.space(Site(0, "head")), seen(theirs, reader, donor)[0][-1]
    own = slice(space.size, 2 * space.size)

    def patch(module, inputs):
        inputs[0][0, len(common) - 1, own] = value[own]

    with theirs.base_model.get_submodule(reader).register_forward_pre_hook(patch):
        expected = float(plain_scores(theirs, good).sum() - plain_scores(theirs, bad).sum())
    pairs = PairSet.read([sentences], model).pairs
    last = patched(model.network, find_donors(model, pairs, pairs), [{space: [1]}]).iloc[-1]
    assert last.patched == pytest.approx(expected, abs=2e-4)
    assert abs(expected - last.margin) > 1e-3


def test_a_hybrids_layer_has_the_heads_of_its_own_block_or_none(pair):
    model, _ = pair("nemotron_h")
    tokens = model.tokenize(TEXT)
    shapes = [{name: x.shape[1:] for name, x in layer.items()} for layer in model.states(tokens)]
    assert shapes == [
        {"block": (16,), "head": (2, 16), "forget": (2,)},
        {"block": (16,)},
        {"block": (16,), "head": (4, 4)},
    ]
    assert [each.layer for each in model.network.attention(random_rows(3))] == [2]
    with pytest.raises(SettingError, match=r"heads are \[2, 0, 4\]"):
        model.log_probabilities(tokens, {1: [0]}, site="head")


def test_a_block_with_both_kinds_of_head_numbers_attention_first(pair):
    (model, theirs), (row,) = pair("falcon_h1"), random_rows(9)
    tokens = model.vocabulary.decode(row)
    states = {name: torch.tensor(x) for name, x in model.states(tokens)[1].items()}
    attention = seen(theirs, "layers.1.self_attn.o_proj", row)[0].view(9, 4, 4)
    gate = F.silu(seen(theirs, "layers.1.mamba.in_proj", row)[1][:, :32])  # it has no norm
    close(states["head"][:, :4], F.pad(attention, (0, 4)))
    close(states["head"][:, 4:].flatten(1) * gate, seen(theirs, "layers.1.mamba.out_proj", row)[0])
    assert states["forget"].isnan().all(0).tolist() == [True] * 4 + [False] * 4

    cut = copy.deepcopy(theirs)
    cut.base_model.layers[0].self_attn.o_proj.weight[:, 4:8] = 0
    cut.base_model.layers[0].mamba.out_proj.weight[:, 16:24] = 0
    scores = model.log_probabilities(tokens, {0: [1, 6]}, site="head")
    close(torch.tensor(scores), plain_scores(cut, row))
    across = holding([{Directions(Site(0, "head"), torch.ones(1, 64)): [0]}])
    with pytest.raises(SettingError, match="no direction"):
        model.network.score([row], interventions=across)


@pytest.mark.parametrize("family", ["rwkv", "diffllama"])
def test_a_family_whose_heads_cannot_be_found_is_refused_by_name(pair, family):
    model, theirs = pair(family)
    tokens = model.tokenize(TEXT)
    expected = plain_scores(theirs.train(), model.vocabulary.encode(tokens).tolist())
    close(torch.tensor(model.log_probabilities(tokens)), expected)
    assert list(model.network.attention(random_rows(3))) == []
    with pytest.raises(SettingError, match=f"no heads .* {family}.*\n.*block"):
        model.log_probabilities(tokens, {0: [0]}, site="head")


@pytest.mark.parametrize("family", [*PROJECTIONS, "mistral", "mamba2", "falcon_h1"])
def test_a_context_that_recurs_is_read_once_where_a_cache_is_exact(pair, family):
    network, (a, b), tokens = pair(family)[0].network, random_rows(7, 7), []
    arguments = [a, b, b, a], random_rows(5, 5, 5, 5, seed=1), list(network.sites), 0, [3]
    expected = gathered(Network.continuations(network, *arguments))
    list(network.continuations(*arguments))  # the first call tries the cache
    embedding = network.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, x: tokens.append(x[0].numel())):
        values = gathered(network.continuations(*arguments))
    torch.testing.assert_close(values, expected, atol=1e-4, rtol=1e-4, equal_nan=True)
    assert sum(tokens) == (4 if family == "mamba" else 2) * 8 + 4 * 5


def test_copies_of_a_row_share_the_blocks_below_their_heads(pair):
    network, rows, tokens = pair("llama")[0].network, random_rows(10) * 8, []
    held = holding([{network.space(Site(n // 4, "head")): [n % 4]} for n in range(8)])
    network.score(rows, interventions=held)  # the first call tries the shortcuts
    first = network.model.base_model.layers[0].mlp
    with first.register_forward_pre_hook(lambda _, x: tokens.append(x[0].shape[:2].numel())):
        network.score(rows, interventions=held)
    assert sum(tokens) == (1 + 4) * 10


@pytest.mark.parametrize(("family", "shape"), [("gptj", {"rotary_dim": 4}), ("cohere", {})])
def test_a_large_vocabulary_gives_the_same_scores_whether_or_not_logits_are_scaled(
    make_hf, family, shape
):
    theirs, tokenizer = make_hf(family, vocab_size=1300, **shape)
    if (bias := theirs.requires_grad_(False).lm_head.bias) is not None:
        bias.copy_(torch.linspace(-9, 9, 1300))
    row = [*range(1299, 0, -13), 511, 512, 1024, 0]
    scores = lm_dynamics.load(theirs, tokenizer).network.score([row])[0, 1:]
    close(scores, plain_scores(theirs, row))


@pytest.mark.parametrize("family", ["llama", "mamba", "mamba2"])
def test_dropped_weights_are_freed_without_the_garbage_collector(pair, family):
    """A full collection is rare, so a series would otherwise keep several snapshots."""
    network = pair(family)[0].network
    gc.disable()
    try:
        for make in (network.copy, lambda: network.control(seed=0)):
            twin = make()
            twin.score([[1, 2, 3]])
            weights = [weakref.ref(weight) for weight in twin.parameters()]
            del twin
            assert all(weight() is None for weight in weights)
    finally:
        gc.enable()
