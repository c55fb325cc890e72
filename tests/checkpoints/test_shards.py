import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from lm_dynamics.checkpoints.loading import load
from lm_dynamics.checkpoints.series import find_series
from lm_dynamics.core.errors import CheckpointError

STANDARD = "model-0000{}-of-00002.safetensors"


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Embedding(23, 6)
        self.rnn = nn.LSTM(6, 6, 2)
        self.decoder = nn.Linear(6, 23)

    def forward(self, ids):
        return self.decoder(self.rnn(self.encoder(ids))[0])


def write_shards(folder, weights, form=STANDARD, index="model.safetensors.index.json", notes=None):
    """As huggingface_hub lays them out. Each half would pass for a model of one layer."""
    folder.mkdir(exist_ok=True)
    files = {key: form.format(1 + ("l1" in key or "decoder" in key)) for key in weights}
    for name in set(files.values()):
        part = {key: weights[key] for key in files if files[key] == name}
        (save_file if name.endswith("safetensors") else torch.save)(part, folder / name)
    if index:
        metadata = {"total_size": 1, **(notes or {})}
        (folder / index).write_text(json.dumps({"metadata": metadata, "weight_map": files}))


@pytest.mark.parametrize(
    ("form", "index"),
    [
        (STANDARD, "model.safetensors.index.json"),
        (STANDARD, None),
        ("pytorch_model-0000{}-of-00002.bin", "pytorch_model.bin.index.json"),
        ("pytorch_model-0000{}-of-00002.bin", None),
        ("model-{}-of-2.safetensors", None),
        ("model-{}-of-2.pt", None),
        ("weights{}.bin", "pytorch_model.bin.index.json"),
    ],
)
def test_shards_are_one_model_however_they_are_named(
    tmp_path, words, assert_computes, warnings, form, index
):
    module = TwoLayers()
    write_shards(tmp_path, module.state_dict(), form, index)
    for source in [tmp_path, tmp_path / "*", *tmp_path.iterdir()]:
        assert [snapshot.step for snapshot in find_series(source)] == [0]
        assert_computes(load(source, words), module)
    assert not warnings


@pytest.mark.parametrize("index", ["model.safetensors.index.json", None])
@pytest.mark.parametrize("lost", [1, 2])
def test_a_missing_shard_is_named(tmp_path, words, index, lost):
    write_shards(tmp_path, TwoLayers().state_dict(), index=index)
    (tmp_path / STANDARD.format(lost)).unlink()
    for source in (tmp_path, tmp_path / STANDARD.format(3 - lost)):
        with pytest.raises(CheckpointError, match=f"{STANDARD.format(lost)} is missing"):
            load(source, words)


def test_shards_of_different_saves_are_refused(tmp_path, words):
    weights = TwoLayers().state_dict()
    write_shards(tmp_path, weights)
    save_file({"decoder.weight": weights["decoder.weight"]}, tmp_path / STANDARD.format(2))
    with pytest.raises(CheckpointError, match=r"lists rnn\.weight_ih_l1"):
        load(tmp_path, words)
    save_file(weights, tmp_path / STANDARD.format(2))
    with pytest.raises(CheckpointError, match="not a separate part"):
        load(tmp_path, words)


def test_a_damaged_index_is_named(tmp_path, words):
    write_shards(tmp_path, TwoLayers().state_dict())
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {')
    with pytest.raises(CheckpointError, match=r"index\.json cannot be read"):
        load(tmp_path, words)


def test_a_tied_weight_is_recovered_from_the_index(tmp_path, words, assert_computes):
    module = TwoLayers()
    module.decoder.weight = module.encoder.weight
    weights = {key: w for key, w in module.state_dict().items() if key != "encoder.weight"}
    write_shards(tmp_path, weights, notes={"encoder.weight": "decoder.weight"})
    assert_computes(load(tmp_path, words), module)


def test_each_step_of_a_series_may_be_sharded(tmp_path, words, assert_computes):
    modules = {500: TwoLayers(), 1000: TwoLayers()}
    for step, module in modules.items():
        write_shards(tmp_path / f"checkpoint-{step}", module.state_dict())
    series = find_series(tmp_path / "checkpoint-*" / "model*")
    assert [snapshot.step for snapshot in series] == [500, 1000]
    for snapshot in series:
        assert_computes(load(snapshot.path, words), modules[snapshot.step])


@pytest.mark.parametrize("suffix", ["pt", "bin"])
def test_whole_models_that_are_named_like_shards_are_a_series(
    tmp_path, saved, words, assert_computes, suffix
):
    modules = {1: TwoLayers(), 2: TwoLayers()}
    for epoch, module in modules.items():
        saved(module.state_dict(), f"lm-{epoch}-of-3.{suffix}")
    series = find_series(tmp_path)
    assert [snapshot.step for snapshot in series] == [1, 2]
    for snapshot in series:
        assert_computes(load(snapshot.path, words), modules[snapshot.step])


def test_a_lone_file_that_may_be_a_shard_says_so(saved, words, warnings):
    load(saved(TwoLayers().state_dict(), "lm-1-of-2.pt"), words)
    assert "was read as a whole model" in warnings[0]
