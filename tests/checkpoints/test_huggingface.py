"""Models of `transformers`, opened in every way that they are saved, against the library itself."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import lm_dynamics
from lm_dynamics.checkpoints.series import find_series
from lm_dynamics.core.errors import CheckpointError, DataError, collected_warnings

TEXT = 'The old farmer said: "A naïve horse crossed 3 bridges."\nThen he left.'


def saved(folder, model, tokenizer=None, **how):
    model.save_pretrained(folder, **how)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@torch.no_grad()
def assert_same(ours, theirs, tokenizer):
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    tokens = ours.tokenize(TEXT)
    assert tokens == tokenizer.convert_ids_to_tokens(ids[0])
    output = theirs(ids, output_hidden_states=True)
    expected = output.logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    np.testing.assert_allclose(ours.log_probabilities(tokens), expected, atol=1e-4)
    # A Mamba lists no embedding first, and every model's last entry is after its final norm.
    below_top = output.hidden_states[0 if theirs.config.model_type == "mamba" else 1 : -1]
    for found, state in zip(ours.states(tokens), below_top, strict=False):
        np.testing.assert_allclose(found["block"], state[0], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "mamba"])
def test_a_saved_folder_gives_the_numbers_of_plain_transformers(family, make_hf, tmp_path):
    model, tokenizer = make_hf(family, num_hidden_layers=3)
    assert_same(lm_dynamics.load(saved(tmp_path, model, tokenizer)), model, tokenizer)


@pytest.mark.parametrize(
    ("family", "reader"),
    [
        ("gpt2", "h.1.mlp.c_proj"),
        ("gpt_neox", "layers.1.mlp.dense_4h_to_h"),
        ("llama", "layers.1.mlp.down_proj"),
    ],
)
def test_mlp_neurons_are_what_the_last_map_of_the_mlp_reads(family, reader, make_hf):
    model, tokenizer = make_hf(family)
    ours, seen = lm_dynamics.load(model, tokenizer), []
    model.base_model.get_submodule(reader).register_forward_pre_hook(lambda _, x: seen.extend(x))
    with torch.no_grad():
        model(**tokenizer(TEXT, return_tensors="pt"))
    np.testing.assert_allclose(ours.states(ours.tokenize(TEXT))[1]["mlp"], seen[0][0], atol=1e-4)


def test_a_state_space_mixer_is_not_taken_for_an_mlp(make_hf):
    assert lm_dynamics.load(*make_hf("mamba")).network.state_names == ("head", "block")


@pytest.mark.parametrize("form", ["shards", "bin", "bfloat16", "float16", "file"])
def test_every_way_of_saving_gives_the_same_model(form, make_hf, tmp_path):
    model, tokenizer = make_hf()
    model.to(getattr(torch, form, torch.float32))
    saved(tmp_path, model, tokenizer, **({"max_shard_size": "8KB"} if form == "shards" else {}))
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (form == "shards")
    if form == "bin":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    source = tmp_path / "model.safetensors" if form == "file" else tmp_path
    assert_same(lm_dynamics.load(source), model.float(), tokenizer)


def test_a_live_model_is_copied_and_left_as_it_was(make_hf):
    model, tokenizer = make_hf()
    wrapper = nn.Sequential(model.bfloat16().train())
    ours = lm_dynamics.load(lm_dynamics.load(wrapper, vocab=tokenizer))
    assert (model.training, model.dtype) == (True, torch.bfloat16)
    assert_same(ours, model.float().eval(), tokenizer)
    assert not {p.data_ptr() for p in model.parameters()} & {
        p.data_ptr() for p in ours.network.parameters()
    }


def test_a_live_mamba_keeps_its_hooks_for_loading(make_hf):
    model, tokenizer = make_hf("mamba")
    lm_dynamics.load(model, vocab=tokenizer)
    weights = model.state_dict()
    weights["backbone.embedding.weight"] = weights.pop("backbone.embeddings.weight")  # an old name
    assert not any(model.load_state_dict(weights))


def test_a_text_past_the_models_context_is_refused(make_hf):
    model = lm_dynamics.load(*make_hf(max_position_embeddings=16))
    with pytest.raises(DataError, match="at most 16 tokens"):
        model.log_probabilities(model.tokenize(TEXT))


def tiny(kind, **settings):
    shape = {"vocab_size": 330, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(kind.config_class(**shape | settings))


REFUSED = {
    "masked language model": lambda f, m, t: saved(f, tiny(transformers.BertForMaskedLM), t),
    "encoder-decoder": lambda f, m, t: saved(f, tiny(transformers.T5ForConditionalGeneration), t),
    "quantised": lambda f, m, t: edit_config(
        saved(f, m, t), quantization_config={"quant_method": "gptq"}
    ),
    "no tokenizer is saved": lambda f, m, t: saved(f, m),
    "no architecture named 'novel'": lambda f, m, t: edit_config(
        saved(f, m, t), model_type="novel"
    ),
    "lacks 12 of the weights": lambda f, m, t: edit_config(saved(f, m, t), n_layer=3),
    "blocks hold weights .* transformer.h.1": lambda f, m, t: edit_config(
        saved(f, m, t), n_layer=1
    ),
    "weights cannot be read": lambda f, m, t: (saved(f, m, t) / "model.safetensors").write_bytes(
        b"cut"
    ),
    "embeds only 300": lambda f, m, t: saved(f, tiny(type(m), vocab_size=300), t),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_measured_is_refused_by_name(cause, make_hf, tmp_path):
    REFUSED[cause](tmp_path, *make_hf())
    with pytest.raises(CheckpointError, match=f"cannot be loaded: .*{cause}.*\n."):
        lm_dynamics.load(tmp_path)


def test_a_live_model_that_reads_both_ways_or_has_no_tokenizer_is_refused(make_hf):
    model, tokenizer = make_hf()
    with pytest.raises(CheckpointError, match="depend on later tokens"):
        lm_dynamics.load(tiny(transformers.BertForMaskedLM), tokenizer)
    with pytest.raises(CheckpointError, match="vocab=tokenizer"):
        lm_dynamics.load(model)


def test_code_that_comes_with_a_model_is_never_run(make_hf, tmp_path):
    folder = saved(tmp_path / "model", *make_hf())
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    edit_config(folder, auto_map=classes, architectures=["Model"])
    with pytest.raises(CheckpointError, match="never run"):
        lm_dynamics.load(folder)
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_gets_its_install_line(make_hf, tmp_path, monkeypatch):
    saved(tmp_path, *make_hf())
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(CheckpointError, match=r"pip install 'lm-dynamics\[hf\]'"):
        lm_dynamics.load(tmp_path)


def test_a_recurrent_model_saved_in_the_same_layout_still_opens(tmp_path):
    parts = {"encoder": nn.Embedding(5, 4), "rnn": nn.LSTM(4, 6), "decoder": nn.Linear(6, 5)}
    save_file(nn.ModuleDict(parts).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "my_lstm"}')
    assert lm_dynamics.load(tmp_path, ["<unk>", "<eos>", "a", "b", "c"]).network.widths == [6]
    with pytest.raises(CheckpointError, match="vocab"):
        lm_dynamics.load(tmp_path)


def test_the_trainers_folders_are_a_series_in_numeric_order(make_hf, tmp_path):
    for seed, step in enumerate([5, 40, 300]):
        model, tokenizer = make_hf(seed=seed)
        saved(tmp_path / f"checkpoint-{step}", model)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "checkpoint-400").mkdir()
    for source in (tmp_path, tmp_path / "checkpoint-*"):
        with collected_warnings() as warnings:
            assert [snapshot.step for snapshot in find_series(source)] == [5, 40, 300]
        assert ["checkpoint-400 lacks its weights" in warning for warning in warnings] == [True]
    shutil.rmtree(tmp_path / "checkpoint-400")
    assert_same(lm_dynamics.load(tmp_path), model, tokenizer)

    final, _ = make_hf(seed=7)
    assert_same(lm_dynamics.load(saved(tmp_path, final)), final, tokenizer)
    with collected_warnings() as warnings:
        assert len(find_series(tmp_path)) == 3
    assert "without the model that is saved beside them" in warnings[0]
    assert len(find_series(tmp_path / "config.json")) == 1


@pytest.mark.parametrize("revisions", ["step1000,step0, step64", "step*"])
def test_revisions_of_a_hub_model_are_a_series(revisions, monkeypatch):
    branches = [SimpleNamespace(name=name) for name in ("main", "step64", "step1000", "step0")]
    refs = SimpleNamespace(branches=branches, tags=[])
    monkeypatch.setattr("huggingface_hub.list_repo_refs", lambda name: refs)
    found = [(s.step, str(s.path)) for s in find_series(f"hf:org/model-14m@{revisions}")]
    assert found == [(step, f"hf:org/model-14m@step{step}") for step in (0, 64, 1000)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["EleutherAI/pythia-14m", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"],
)
def test_published_models_give_the_numbers_of_plain_transformers(name):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert_same(lm_dynamics.load(f"hf:{name}"), theirs, tokenizer)
