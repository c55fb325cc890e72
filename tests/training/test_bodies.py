"""Transformers and state-space models, trained here."""

import math
import sys
from contextlib import closing

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import lm_dynamics
from lm_dynamics import Results, load
from lm_dynamics.checkpoints import native
from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.families import family_of
from lm_dynamics.models.settings import ModelSettings
from lm_dynamics.training.perplexity import split_loss
from lm_dynamics.training.settings import TrainSettings
from tests.conftest import LITTLE_MAP
from tests.training.test_resume import Crash, assert_same_run
from tests.training.test_run import curve

SMALL = ["model.hidden_size=16", "model.num_layers=2", "trainer.sequence_length=64"]
SMALL += ["trainer.batch_size=2", "trainer.max_steps=12", "trainer.validate_every=4"]
UNPROBED = [*SMALL, "probes=none", "probes.steps=[]"]
BODIES = pytest.mark.parametrize("preset", ["transformer", "mamba"])


def body(family, tokens=50, context=12, **settings):
    settings = ModelSettings(family=family, hidden_size=16, context=context, **settings)
    kind = family_of(settings)
    return kind.from_seed(kind.config_class.of(settings, tokens), seed=0)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("mamba2", {}),
        ("gpt2", {}),
        ("gpt_neox", {"rotary_pct": 0.5}),  # an old name, which the library translates
        ("mamba", {}),
        ("rwkv", {}),
        ("gemma2", {"final_logit_softcapping": 0.1}),
        ("granite", {"logits_scaling": 4.0}),
        ("mixtral", {"num_local_experts": 3}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.1}),
    ],
)
def test_a_steps_loss_and_gradients_are_those_of_the_plain_loop(family, config):
    network = body(family, config=config).train()
    plain = AutoModelForCausalLM.from_config(network.architecture.config).train()
    plain.load_state_dict(network.model.state_dict())
    ids = torch.randint(50, (3, 12), generator=torch.Generator().manual_seed(0))
    # The plain loop reads the last token too, which counts only in the balance of experts.
    counted = {"attention_mask": F.pad(torch.ones(3, 11), (0, 1))} if family == "mixtral" else {}
    expected = plain(input_ids=ids, labels=ids, use_cache=False, **counted).loss
    loss, _ = network.loss(ids.T[:-1], ids.T[1:].flatten(), None, [])
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-6)
    for ours, theirs in zip(network.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-6, rtol=1e-4)
    assert network.embedding.padding_idx is None


def test_a_cap_that_small_logits_never_reach_is_still_found():
    assert not body("gemma2").has_plain_loss
    assert body("gemma2", config={"final_logit_softcapping": None}).has_plain_loss


@pytest.mark.parametrize("tokens", [5, 12, 13, 9001])
def test_perplexity_counts_each_token_once_after_half_a_window(tokens):
    network, ids = body("llama"), np.random.default_rng(0).integers(50, size=tokens)
    text, ends = torch.tensor([ids[-1], *ids]), sorted({*range(12, tokens, 6), tokens})
    rows = torch.stack([text[max(end - 12, 0) : end + 1] for end in ends])
    with torch.no_grad():
        losses = F.cross_entropy(
            network.model(rows[:, :-1]).logits.mT, rows[:, 1:], reduction="none"
        )
    new = [row[-count:] for row, count in zip(losses, np.diff([0, *ends]), strict=True)]
    assert split_loss(network, ids) == pytest.approx(float(torch.cat(new).mean()), rel=1e-6)


@pytest.mark.parametrize(
    "recipe",
    [["model=transformer", "optimizer=fast", "optimizer.sparse_rows=true"], ["model=mamba"]],
)
def test_a_run_learns_and_is_probed_resumed_and_analysed(train, tmp_path, recipe):
    settings = [*recipe, *SMALL, "probes.taggers=[]", "probes.steps=[0,12]", "resume=true"]
    settings += ["optimizer.learning_rate=0.02", "probes.words=300"]
    whole, broken = train(tmp_path / "whole", *settings), tmp_path / "broken"
    with pytest.raises(MemoryError):
        train(broken, *settings, watchers=[Crash(7)])
    assert_same_run(whole, train(broken, *settings))
    assert curve(whole, "valid_perplexity")[12] < len(load(whole).vocabulary) / 1.5
    assert set(curve(whole, "gradient_concentration").index) == {0, 12}
    last = whole / "checkpoints" / "last.ckpt"
    assert len(lm_dynamics.analyze(last, preset="timescales", **LITTLE_MAP).units) == 32


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model=word_lstm"], ("sgd", 20, 0.25, "zero", 0.2)),
        (["model=transformer"], ("adamw", 3e-3, 1, "zero", 0.1)),
        (
            ["model.family=gpt2", "optimizer.clip=2", "model.dropout=0"],
            ("adamw", 3e-3, 2, "zero", 0),
        ),
        (["model=transformer", "optimizer=classic"], ("sgd", 1, 0.25, "zero", 0.1)),
        (["model=transformer", "optimizer=fast"], ("adamw", 3e-3, 1, "zero", 0.1)),
        (["model.family=phi", "optimizer=fast"], ("adamw", 3e-3, 1, "unigram", 0.1)),
    ],
)
def test_the_recipe_that_is_recorded_is_the_one_that_trains(
    start_run, tmp_path, overrides, expected
):
    start_run(tmp_path, *overrides, *UNPROBED).close()
    config = Results.read(tmp_path).config
    recipe = map(config["optimizer"].get, ("algorithm", "learning_rate", "clip", "decoder_bias"))
    assert (*recipe, config["model"]["dropout"]) == expected


@pytest.mark.parametrize(("level", "context"), [("word", 128), ("char", 256)])
def test_characters_get_a_longer_window(level, context):
    settings = TrainSettings(model={"family": "llama", "level": level}).for_family()
    assert settings.model.context == settings.trainer.sequence_length == context


def test_a_key_of_the_config_is_set_as_a_number_in_either_way(start_run, tmp_path):
    typed = ["+model.config={initializer_range: 1}", "model.config.intermediate_size=40"]
    (run := start_run(tmp_path, "model=transformer", *UNPROBED, *typed)).close()
    config = run.module.network.model.config
    assert (config.initializer_range, config.intermediate_size) == (1, 40)


def test_dropout_thins_a_step_and_leaves_no_trace():
    network, ids = body("mamba2"), torch.arange(12)[:, None]
    before, thinned, after = (network.top_states(ids, [], rate)[0] for rate in (0, 0.5, 0))
    assert before.equal(after) and not before.allclose(thinned)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=transformer model.heads=3", r"model.heads=3 .*\n.*multiple"),
        ("model=mamba model.heads=5", r"model.heads=5 .*\n.*multiple"),
        ("model.family=lama", r"lama is no model_type.*\n.*llama"),
        ("model.family=bert", r"bert is no causal.*masked.*\n.*causal family"),
        ("model.family=t5", r"t5 is no causal.*\n.*causal family"),
        ("model.family=gemma3", r"more than text.*\n.*gemma3_text"),
        ("model=transformer +model.config={mlp_bais:true}", r"mlp_bais.*\n.*mlp_bias"),
        ("model=transformer +model.config={attn_implementation:a/b}", "does not have"),
        ("model=transformer +model.config={hidden_act:none}", r"cannot be built.*\n.*model.config"),
        ("model.family=gpt2 +model.config={n_embd:8}", r"n_embd.*model.hidden_size.*\n.*Leave"),
        ("model.family=rwkv model.heads=2", r"no heads.*\n.*model.heads"),
        ("model=transformer model.hidden_size=[8,8]", r"one width.*\n.*model.num_layers"),
        ("model=char_gru model.family=gpt2", r"model.cell is for a recurrent.*\n.*Leave"),
        ("model.context=64", r"model.context is not for a recurrent.*\n.*model=transformer"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused_before_the_text_is_read(
    start_run, tmp_path, overrides, message
):
    with pytest.raises(SettingError, match=message):
        start_run(tmp_path / "run", *UNPROBED, *overrides.split(), "data.path=absent.txt")
    assert not (tmp_path / "run").exists()


def test_a_loss_that_is_not_the_plain_softmaxs_is_not_sampled(start_run, tmp_path):
    with pytest.raises(SettingError, match=r"cohere.*\n.*optimizer.loss=exact"):
        start_run(tmp_path, *UNPROBED, "model.family=cohere", "optimizer=fast")


def test_without_the_extra_the_install_line_is_given(start_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SettingError, match=r"lm-dynamics\[hf\]"):
        start_run(tmp_path, "model=mamba")


def test_a_checkpoint_cannot_name_a_kernel_or_code_to_run():
    shape = body("llama").architecture
    named = '{"attn_implementation": "a/b", "auto_map": {"AutoModelForCausalLM": "a.B"}, '
    network = native.family_named("transformers").from_seed(
        type(shape)(named + shape.definition[1:], shape.context), seed=0
    )
    assert network.model.config._attn_implementation == "sdpa"
    assert not hasattr(network.model.config, "auto_map")


@pytest.mark.slow
def test_a_saved_model_is_fine_tuned_from_its_own_weights(train, make_hf, toy_text, tmp_path):
    for part in make_hf("gpt2"):
        part.save_pretrained(tmp_path / "theirs")
    tuning = [*UNPROBED, "probes.steps=[0]", f"init={tmp_path / 'theirs'}", "resume=true"]
    run, broken = train(tmp_path / "tuned", *tuning), tmp_path / "broken"
    with pytest.raises(MemoryError):
        train(broken, *tuning, watchers=[Crash(5)])
    assert_same_run(run, train(broken, *tuning))
    theirs, first = load(tmp_path / "theirs"), load(run / "checkpoints" / "step-000000.ckpt")
    tokens = theirs.tokenize("The farmer saw a horse.")
    assert np.allclose(first.log_probabilities(tokens), theirs.log_probabilities(tokens))
    assert curve(run, "valid_perplexity").is_monotonic_decreasing
    assert Results.read(run).config["model"]["family"] == "gpt2"
    with pytest.raises(SettingError, match=r"at most 256.*\n.*model.context"):
        train(tmp_path / "long", *tuning, "model.context=300")


class Products(pl.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        maps = [each for each in module.network.modules() if isinstance(each, torch.nn.Linear)]
        self.hook = maps[0].register_forward_hook(
            lambda *call: setattr(self, "dtype", call[-1].dtype)
        )

    def on_train_batch_end(self, *_):
        self.hook.remove()


@pytest.mark.slow
@BODIES
def test_mixed_precision_follows_float32(start_run, tmp_path, preset):
    losses, brief = {}, [f"model={preset}", *UNPROBED, "trainer.max_steps=2"]
    for precision in ("32", "bf16"):
        with closing(
            start_run(tmp_path / precision, *brief, f"trainer.precision={precision}")
        ) as run:
            run.fit([products := Products()])
        losses[products.dtype] = math.log(run.about.valid_perplexity)
    assert losses[torch.bfloat16] == pytest.approx(losses[torch.float32], abs=0.02)


@pytest.mark.slow
@BODIES
def test_two_devices_equal_one_with_twice_the_batch(toy_text, tmp_path, preset):
    model = {"family": {"transformer": "llama", "mamba": "mamba2"}[preset], "hidden_size": 16}
    common = {"data": {"path": toy_text}, "model": model | {"dropout": 0}, "probes": "none"}
    one, two = (
        lm_dynamics.train(
            tmp_path / str(n),
            **common,
            trainer={"devices": n, "accelerator": "cpu", "batch_size": 4 // n, "max_steps": 6},
        )
        for n in (1, 2)
    )
    assert one.summary["valid_perplexity"] == pytest.approx(two.summary["valid_perplexity"], 1e-4)
    assert len(one.samples) == len(two.samples) > 0
