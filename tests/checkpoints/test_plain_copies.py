"""However a `transformers` model was set up or tuned, its copy and snapshots compute the same."""

import json
from types import MethodType

import accelerate
import numpy as np
import peft
import pytest
import torch

import lm_dynamics
from lm_dynamics.checkpoints.series import find_series
from lm_dynamics.core.errors import CheckpointError, collected_warnings
from lm_dynamics.models.contrasts import margins

IDS = torch.arange(20, 32)[None]
EXPERTS = {"num_experts_per_tok": 2, "num_key_value_heads": 2}
QWEN_MOE = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8}
QWEN_MOE["shared_expert_intermediate_size"] = 32
GEMMA = {"num_key_value_heads": 2, "head_dim": 8}


@torch.no_grad()
def their_scores(model, ids=IDS):
    logits = model(input_ids=ids, return_dict=True).logits[0, :-1]
    return logits.log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].numpy()


def assert_scores(ours, expected, atol=1e-4):
    scores = ours.log_probabilities(ours.vocabulary.decode(IDS[0]))
    np.testing.assert_allclose(scores, expected, atol=atol)


def snapshot_of(ours, folder):
    ours.save_pretrained(folder / "snapshot")
    with collected_warnings() as warnings:
        reopened = lm_dynamics.load(folder / "snapshot")
    assert not warnings
    return reopened


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def randomised(model):
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model.eval()


@pytest.mark.parametrize("was_evaluated", [False, True])
def test_an_rwkv_is_saved_with_the_weights_that_it_trains(was_evaluated, make_hf, tmp_path):
    model, tokenizer = make_hf("rwkv", num_hidden_layers=3, rescale_every=1)
    expected = their_scores(randomised(model).train())
    if was_evaluated:
        their_scores(model.eval())
    ours = lm_dynamics.load(model, tokenizer)
    assert_scores(snapshot_of(ours, tmp_path), expected)
    assert_scores(ours, expected)


def test_an_rwkv_snapshot_that_holds_rescaled_weights_opens_rightly(make_hf, tmp_path):
    model, tokenizer = make_hf("rwkv", num_hidden_layers=3, rescale_every=1)
    expected = their_scores(randomised(model).train())
    their_scores(model.eval())
    model.save_pretrained(tmp_path)
    (tmp_path / "trainer_state.json").write_text('{"global_step": 1, "data_hash": "abc"}')
    assert_scores(lm_dynamics.load(tmp_path, tokenizer), expected)


@pytest.mark.parametrize(
    "switch",
    [
        {"output_router_logits": True},
        {"output_attentions": True, "output_hidden_states": True},
        {"return_dict": False},
    ],
    ids=str,
)
def test_a_configurations_further_outputs_change_nothing(switch, make_hf, tmp_path):
    model, tokenizer = make_hf("mixtral", num_local_experts=4, **EXPERTS)
    expected = their_scores(model)
    model.save_pretrained(tmp_path)
    edit(tmp_path / "config.json", **switch)
    model.set_attn_implementation("eager")
    model.config.update(switch)
    for source in (model, tmp_path):
        assert_scores(lm_dynamics.load(source, tokenizer), expected)
    assert all(getattr(model.config, name) == value for name, value in switch.items())


GEMMA4 = GEMMA | {"vocab_size_per_layer_input": 330, "hidden_size_per_layer_input": 32}


@pytest.mark.parametrize(
    ("family", "settings", "reader"),
    [
        ("gemma4_text", GEMMA4, "layers.1.mlp.down_proj"),
        ("rwkv", {}, "blocks.1.feed_forward.value"),
        ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 16}, "decoder.layers.1.fc2"),
        ("qwen2_moe", QWEN_MOE, None),
        ("gemma4_text", GEMMA4 | QWEN_MOE | {"enable_moe_block": True, "top_k_experts": 2}, None),
    ],
)
def test_the_mlp_is_the_whole_feed_forward_branch_or_no_site(family, settings, reader, make_hf):
    model, tokenizer = make_hf(family, **settings)
    ours, seen = lm_dynamics.load(randomised(model), tokenizer), []
    states = ours.states(ours.vocabulary.decode(IDS[0]))[1]
    assert ("mlp" in states) == bool(reader)
    if reader:
        layer = model.base_model.get_submodule(reader)
        layer.register_forward_pre_hook(lambda _, args: seen.extend(args))
        their_scores(model)
        np.testing.assert_allclose(states["mlp"], seen[0].reshape(IDS.shape[1], -1), atol=1e-4)


def flash(model, folder):
    model.config._attn_implementation = "flash_attention_2"


def compiled_forward(model, folder):
    for module in (model, model.model, model.model.layers[0].mlp):
        module.forward = torch.compile(module.forward, backend="eager")


def compiled_blocks(model, folder):
    for n, block in enumerate(model.model.layers):
        model.model.layers[n] = torch.compile(block, backend="eager")


def hooked(model, folder):
    hook = accelerate.hooks.AlignDevicesHook("meta")  # stands for a GPU, to which inputs are sent
    accelerate.hooks.add_hook_to_module(model.model.layers[0], accelerate.hooks.ModelHook())
    model.model.layers[0]._hf_hook = hook


def in_mid_training(model, folder):
    model.model.last_states = model.model(IDS).last_hidden_state


def offloaded(model, folder):
    their_scores(accelerate.cpu_offload(model, "cpu"))


def partly_on_disk(model, folder):
    places = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    places |= dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")
    their_scores(accelerate.dispatch_model(model, places, "cpu", offload_dir=folder / "offloaded"))


@pytest.mark.parametrize(
    "set_up",
    [flash, compiled_forward, compiled_blocks, hooked, in_mid_training, offloaded, partly_on_disk],
)
def test_a_copy_keeps_nothing_that_served_speed_or_placement(set_up, make_hf, tmp_path):
    model, tokenizer = make_hf("llama", tie_word_embeddings=True)
    expected, plain = their_scores(model), lm_dynamics.load(model, tokenizer)
    set_up(model, tmp_path)
    before = [dict(vars(module)).keys() for module in model.modules()]
    ours = lm_dynamics.load(model, tokenizer)
    assert [vars(module).keys() for module in model.modules()] == before
    for weight in model.parameters():
        weight.data.zero_()
    assert_scores(ours, expected)
    assert_scores(snapshot_of(ours, tmp_path), expected)
    assert ours.network.describe() == plain.network.describe()


def test_an_offloaded_model_is_recorded(make_hf, toy_text, tmp_path, no_report):
    model, tokenizer = make_hf("llama")
    expected = their_scores(model)
    offloaded(model, tmp_path)
    lm_dynamics.Recorder(model, toy_text, tokenizer, tmp_path, enabled=False).close()
    assert_scores(lm_dynamics.load(tmp_path), expected)


def test_a_replaced_forward_is_kept_if_a_copy_can_run_it(make_hf):
    model, tokenizer = make_hf("llama")
    mlp = model.model.layers[0].mlp
    mlp.forward = MethodType(lambda self, x: self.down_proj(self.up_proj(x).relu()), mlp)
    expected, ours = their_scores(model), lm_dynamics.load(model, tokenizer)
    mlp.up_proj.weight.data.zero_()
    assert_scores(ours, expected)
    mlp.forward = lambda x: mlp.down_proj(mlp.up_proj(x))
    with pytest.raises(CheckpointError, match=r"`forward` of its LlamaMLP.*\n.*MethodType"):
        lm_dynamics.load(model, tokenizer)


def lora(*more, **settings):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj", *more], **settings)


ADAPTERS = {
    "lora": lora,
    "on a tied decoder": lambda: lora("lm_head"),
    "on a tied embedding": lambda: lora("embed_tokens"),
    "dora with a whole decoder": lambda: lora(use_dora=True, modules_to_save=["lm_head"]),
    "some tokens": lambda: lora(trainable_token_indices=[21, 25]),
    "ia3": lambda: peft.IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"]),
}


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_counts_in_every_measure_live_saved_or_recorded(adapter, make_hf, tmp_path):
    base, tokenizer = make_hf("llama", tie_word_embeddings=True)
    for part in (base, tokenizer):
        part.save_pretrained(tmp_path / "base")
    base.name_or_path, untuned = str(tmp_path / "base"), their_scores(base)
    model = peft.get_peft_model(base, ADAPTERS[adapter]())
    at_first = lm_dynamics.load(model, tokenizer).network.describe()
    expected = their_scores(randomised(model))
    assert abs(expected - untuned).max() > 0.1
    model.save_pretrained(tmp_path / "adapter")
    other = torch.cat([IDS[:, :-1], IDS[:, :1]], 1)
    margin = expected[-1] - their_scores(model, other)[-1]

    live = lm_dynamics.load(model, tokenizer)
    for ours in (live, snapshot_of(live, tmp_path), lm_dynamics.load(tmp_path / "adapter")):
        assert_scores(ours, expected)
        pair = IDS[0].numpy(), other[0].numpy()
        assert margins(ours.network, [pair]).item() == pytest.approx(margin, abs=1e-4)
        assert ours.states(["a"])[0]["mlp"].shape == (1, 24)
        assert ours.network.describe() == at_first
    np.testing.assert_array_equal(their_scores(model), expected)
    with model.disable_adapter():
        assert_scores(lm_dynamics.load(model, tokenizer), untuned)


def test_pairs_are_scored_by_the_models_own_decoder(make_hf):
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, tokenizer = make_hf("llama")
    model.lm_head.__class__ = Doubling
    other = torch.cat([IDS[:, :-1], IDS[:, :1]], 1)
    margin = margins(
        lm_dynamics.load(model, tokenizer).network, [(IDS[0].numpy(), other[0].numpy())]
    )
    expected = their_scores(model)[-1] - their_scores(model, other)[-1]
    assert margin.item() == pytest.approx(expected, abs=1e-4)


def test_an_adapter_that_transformers_added_is_merged_too(make_hf, tmp_path):
    model, tokenizer = make_hf("llama")
    model.add_adapter(lora())
    expected = their_scores(randomised(model))
    assert_scores(snapshot_of(lm_dynamics.load(model, tokenizer), tmp_path), expected)


def test_a_learned_prompt_is_refused(make_hf, tmp_path):
    base, tokenizer = make_hf("llama")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(base, prompt)
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        with pytest.raises(CheckpointError, match=r"its adapter .*\n.*LoRA"):
            lm_dynamics.load(source, tokenizer)


def test_adapter_folders_are_a_series_and_need_their_own_base(make_hf, tmp_path, monkeypatch):
    base, tokenizer = make_hf("llama")
    cached = tmp_path / "cache" / "models--org--base"
    for part in (base, tokenizer):
        part.save_pretrained(cached / "snapshots" / "abc")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    model, run = peft.get_peft_model(base, lora()), tmp_path / "run"
    for step in (5, 40):
        randomised(model).save_pretrained(run / f"checkpoint-{step}")
    config = run / "checkpoint-40" / "adapter_config.json"
    edit(config, base_model_name_or_path="org/base")
    assert [snapshot.step for snapshot in find_series(run)] == [5, 40]
    assert_scores(lm_dynamics.load(run), their_scores(model))

    make_hf("llama", num_hidden_layers=3)[0].save_pretrained(tmp_path / "deeper")
    make_hf("llama", intermediate_size=32)[0].save_pretrained(tmp_path / "wider")
    for name, cause in [
        (tmp_path / "wider", r"size mismatch.*down_proj.*\n.*base_model_name_or_path"),
        ("org/absent", r"'org/absent'.*\n.*hf download"),
        (tmp_path / "moved", r"moved.*\n.*base_model_name_or_path"),
        (tmp_path / "deeper", "does not fit its base"),
    ]:
        edit(config, base_model_name_or_path=str(name))
        with pytest.raises(CheckpointError, match=cause):
            lm_dynamics.load(run)
    config.unlink()
    with pytest.raises(CheckpointError, match=r"no adapter_config\.json"):
        lm_dynamics.load(run)


def test_a_model_with_no_stated_limit_reads_a_long_text_in_windows(make_hf):
    model, tokenizer = make_hf("bloom")
    del model.config.max_position_embeddings
    ids = tokenizer.encode(text := "The old farmer saw 12 green horses. " * 130)
    assert 2047 < len(ids) < 3070
    first, last = (their_scores(model, torch.tensor([[0, *x]])) for x in (ids[:2047], ids[-2047:]))
    expected = np.exp(-np.concatenate([first, last[2047 - len(ids) :]]).mean())
    ours, lengths = lm_dynamics.load(model, tokenizer), []
    embedding = ours.network.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert ours.perplexity(text) == pytest.approx(expected, rel=1e-5)
    assert max(lengths) == 2048
