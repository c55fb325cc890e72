import gzip
import io
import json
import os
import pickle
import random
import struct
import sys
import tarfile
import types
import zipfile
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from lm_dynamics.checkpoints import native, pickles
from lm_dynamics.checkpoints.files import read_file
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.checkpoints.pickles import LEGACY_MAGIC
from lm_dynamics.core.errors import CheckpointError, LMDynamicsError

LEGACY = {"_use_new_zipfile_serialization": False}


class Plain(nn.Module):
    def __init__(self, embedding=5, tied=False):
        super().__init__()
        self.encoder = nn.Embedding(23, embedding)
        self.rnn = nn.LSTM(embedding, 6, 2)
        self.decoder = nn.Linear(6, 23)
        if tied:
            self.decoder.weight = self.encoder.weight

    def forward(self, ids):
        return self.decoder(self.rnn(self.encoder(ids))[0])


class Call:
    """Pickles as a call of `function`, followed by setting `state`."""

    def __init__(self, function, *args, state=None):
        self.reduced = (function, args, state)

    def __reduce__(self):
        return self.reduced


def write_by_hand(path, content, storages):
    """The old format. In `content`, a tuple that starts with "storage" refers to one."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return value if isinstance(value, tuple) and value[:1] == ("storage",) else None

    with path.open("wb") as file:
        for header in (LEGACY_MAGIC, 1001, {"little_endian": True}):
            pickle.dump(header, file, 2)
        Pickler(file, 2).dump(content)
        pickle.dump(list(storages), file, 2)
        for values in storages.values():
            file.write(struct.pack("<q", len(values)) + values.numpy().tobytes())
    return path


@pytest.mark.parametrize(
    "name",
    ["whole_lstm", "list_lstm", "parallel_lstm", "protocol4_lstm", "whole_gru_tied"],
)
def test_files_from_torch_1_0_give_the_log_probabilities_that_it_gave(shared_data, name):
    folder = shared_data / "old-torch"
    expected = json.loads((folder / "expected.json").read_text())
    model = load(folder / f"{name}.pt", folder / "vocab.txt")
    np.testing.assert_allclose(
        model.log_probabilities(expected["tokens"]),
        expected["log_probability_of_each_next_token"][f"{name}.pt"],
        atol=1e-4,
    )


@pytest.mark.parametrize("protocol", [0, 1, 2, 3, 4, 5])
@pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])
def test_a_whole_module_loads_in_any_container(saved, words, assert_computes, protocol, options):
    module = Plain()
    path = saved(module, pickle_protocol=protocol, **options)
    assert_computes(load(path, words), module)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_module_written_by_pickle_itself_loads(tmp_path, words, assert_computes, protocol):
    module, path = Plain(), tmp_path / "model.pkl"
    path.write_bytes(pickle.dumps(module, protocol))
    assert_computes(load(path, words), module)


@pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_weights_of_any_precision_become_float32(saved, words, assert_computes, dtype, options):
    module = Plain().to(dtype)
    model = load(saved(module.state_dict(), **options), words)
    assert {weight.dtype for weight in model.network.parameters()} == {torch.float32}
    assert_computes(model, module.float())


@pytest.mark.parametrize("as_views", [False, True], ids=["tensor offsets", "storage views"])
def test_torch_0_3_cuda_weights_in_one_storage_load(tmp_path, words, assert_computes, as_views):
    module = Plain()
    flat = torch.cat([torch.zeros(3), *(p.detach().flatten() for p in module.parameters())])
    offsets = iter(np.cumsum([3, *(p.numel() for p in module.parameters())]).tolist())

    def parameter(p):
        offset = next(offsets)
        view = (f"view{offset}", offset, p.numel()) if as_views else None
        storage = ("storage", torch.cuda.FloatStorage, "1", "cuda:0", len(flat), view)
        layout = (0 if as_views else offset, tuple(p.shape), p.stride())
        data = Call(torch._utils._rebuild_tensor, storage, *layout)
        return Call(nn.Parameter, state=(data, None, None, True, False))

    def old(m):
        parameters = [[name, parameter(p)] for name, p in m.named_parameters(recurse=False)]
        children = [[name, old(child)] for name, child in m.named_children()]
        state = {
            "_parameters": Call(OrderedDict, parameters),
            "_modules": Call(OrderedDict, children),
        }
        return Call(type(m), state=state)

    path = write_by_hand(tmp_path / "old.pt", old(module), {"1": flat})
    assert_computes(load(path, words), module)


@pytest.mark.parametrize("tied", [False, True])
def test_safetensors_load_and_recover_a_tied_weight(tmp_path, words, assert_computes, tied):
    module = Plain(6, tied)
    safetensors.torch.save_model(module, tmp_path / "model.safetensors")
    model = load(tmp_path / "model.safetensors", words)
    assert model.network.architecture.tied == tied
    assert_computes(model, module)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_comes_back_as_pickle_gives_it(protocol):
    shared = ["é", -(2**70), 1.5, None, True, (), (1,), (1, 2, 3, 4), "a\nb\\"]
    data = {"a": shared, 3: OrderedDict(b=shared), "c": Counter("aab"), "d": b"\xff\x00"}
    data["e"] = defaultdict(list, x=[1])
    assert pickles.unpickle(io.BytesIO(pickle.dumps(data, protocol)), {}) == data


def test_python_2_strings_are_read_as_utf8():
    assert pickles.unpickle(io.BytesIO(b"\x80\x02U\x05caf\xc3\xa9."), {}) == "café"


@pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])
def test_a_pickle_that_would_create_a_file_creates_none(saved, tmp_path, words, options):
    target = tmp_path / "created"
    payloads = [Call(os.mkdir, str(target)), Call(exec, f"open({str(target)!r}, 'w').close()")]
    for payload in payloads:
        path = saved({"model": Plain().state_dict(), "extra": payload}, **options)
        load(path, words)
        load(saved(Plain()), saved({"words": words, "extra": payload}, "vocab.pt"))
        assert not target.exists()
    torch.load(saved(payloads[1], **options), weights_only=False)
    assert target.exists(), "the payload is harmless, so the test above shows nothing"


def test_a_module_that_the_file_names_is_not_imported(saved, tmp_path, words, monkeypatch):
    theirs = types.ModuleType("their_model")
    theirs.Model = type("Model", (Plain,), {"__module__": "their_model"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "their_model", theirs)
        path = saved(theirs.Model())
    (tmp_path / "their_model.py").write_text("class Model: ...")
    monkeypatch.syspath_prepend(tmp_path)
    load(path, words)
    assert "their_model" not in sys.modules


def archive(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr("folder/model.pt", b"...")
    else:
        with tarfile.open(fileobj=buffer, mode="w") as file:
            file.addfile(tarfile.TarInfo("model.pt"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><title>404</title></html>", "HTML page"),
        (gzip.compress(b"weights"), "is compressed"),
        (archive("zip"), "zip archive"),
        (archive("tar"), "tar archive"),
        (b"the\nof\nand\n", "not a checkpoint"),
        (pickle.dumps(["the", "of"]), "holds no weights"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**50) + b".", "truncated"),  # a petabyte string
        (b"\x80\x02Nr\xff\xff\xff\xff.", "holds no weights"),  # memo slot 4 billion
        (b"\x80\x02})" + b"2\x86" * 200 + b"Ns.", "holds no weights"),  # a key with 2**200 leaves
        (b"\x80\x02)" + b"\x85" * 50_000 + b".", "holds no weights"),  # nested 50,000 deep
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_checkpoint_is_named(tmp_path, words, data, cause):
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(CheckpointError, match=cause):
        load(tmp_path / "model.pt", words)


@pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])
def test_a_truncated_file_is_called_truncated(saved, words, options):
    path = saved(Plain(), **options)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="is truncated"):
        load(path, words)


def test_one_flipped_bit_in_a_weight_is_noticed(saved, words):
    module = Plain()
    path = saved(module)
    data = bytearray(path.read_bytes())
    data[data.index(module.decoder.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match="damaged"):
        load(path, words)


def test_a_file_saved_without_checksums_loads(saved, words, assert_computes):
    module = Plain()
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        path = saved(module)
    assert_computes(load(path, words), module)


@pytest.mark.parametrize(
    ("size", "shape", "stride"),
    [(2**40, (4,), (1,)), (4, (2**20, 2**20), (2**20, 1)), (4, (2**20, 2**20), (0, 0))],
)
def test_a_tensor_that_claims_more_than_the_file_has_is_refused(tmp_path, size, shape, stride):
    storage = ("storage", torch.FloatStorage, "1", "cpu", size, None)
    weight = Call(torch._utils._rebuild_tensor, storage, 0, shape, stride)
    path = write_by_hand(tmp_path / "model.pt", {"weight": weight}, {"1": torch.zeros(4)})
    with pytest.raises(CheckpointError, match=r"a tensor .*claims .*the file"):
        read_file(path)


def test_one_matrix_under_very_many_names_is_refused(opened):
    matrix = torch.zeros(400, 100)
    parts = [f"rnn.weight_{part}_l{i}" for i in range(200) for part in ("ih", "hh")]
    with pytest.raises(CheckpointError, match="far more than the file has"):
        opened(dict.fromkeys(parts, matrix))


def test_modules_nested_twice_over_are_refused(opened):
    module = nn.Identity()
    for _ in range(25):
        module = nn.ModuleList([module, module])
    with pytest.raises(CheckpointError, match="parts"):
        opened(module)


def test_an_endless_pickle_is_refused(saved, words, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPERATIONS", 100)
    with pytest.raises(CheckpointError, match="100 operations"):
        load(saved(list(range(200))), words)


def test_a_sparse_weight_is_refused_rather_than_skipped(opened):
    weights = Plain().state_dict()
    weights["decoder.weight"] = weights["decoder.weight"].to_sparse()
    with pytest.raises(CheckpointError, match=r"decoder\.weight is not an ordinary tensor"):
        opened(weights)


def test_our_own_checkpoint_comes_back_whole(make_model, tmp_path):
    model = make_model("gru", (8, 5), "char")
    native.save(model, tmp_path / "ours.ckpt")
    again = load(tmp_path / "ours.ckpt")
    assert (again.vocabulary, again.tokenizer) == (model.vocabulary, model.tokenizer)
    assert np.array_equal(
        again.log_probabilities("the river"), model.log_probabilities("the river")
    )


def test_our_own_newer_or_cut_checkpoint_gets_a_clear_message(make_model, tmp_path):
    path = tmp_path / "ours.ckpt"
    native.save(make_model(), path, {"format_version": 99})
    with pytest.raises(CheckpointError, match="newer lm-dynamics"):
        load(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(CheckpointError, match="truncated"):
        load(path)


def mutated(data, rng):
    data, place = bytearray(data), rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            del data[place:]
        case 1:
            del data[place : place + rng.randint(1, 30)]
        case 2:
            data[place] = rng.randrange(256)
        case 3:
            data[place] ^= 1 << rng.randrange(8)
    return data


@pytest.mark.parametrize("kind", ["module", "module zip", "state dict", "safetensors", "ours"])
def test_cut_and_mutated_files_give_only_our_errors(kind, saved, tmp_path, words, make_model):
    path = tmp_path / "model.pt"
    # The old format has no checksums, so its mutations reach every later stage.
    if kind == "ours":
        native.save(make_model(widths=(2,)), path)
        saved(torch.load(path), **LEGACY)
    elif kind == "safetensors":
        safetensors.torch.save_model(Plain(), path)
    elif kind == "state dict":
        saved({"model": Plain().state_dict(), "words": words}, **LEGACY)
    else:
        saved(Plain(), **({} if "zip" in kind else LEGACY))
    data, rng, outcomes = path.read_bytes(), random.Random(0), Counter()
    for trial in range(int(os.environ.get("FUZZ_TRIALS", "150"))):
        path = tmp_path / f"{trial}.pt"
        path.write_bytes(mutated(data, rng))
        try:
            load(path, None if kind in ("ours", "state dict") else words)
            outcomes["loaded"] += 1
        except LMDynamicsError:
            outcomes["refused"] += 1
        path.unlink()
    assert outcomes["loaded"] and outcomes["refused"]
