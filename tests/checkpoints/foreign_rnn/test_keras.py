"""Files that three versions of Keras saved, against Keras's own output. See ../keras/make.py."""

import json
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from lm_dynamics.checkpoints import native
from lm_dynamics.checkpoints.loading import load
from lm_dynamics.checkpoints.series import find_series
from lm_dynamics.core.errors import CheckpointError, SettingError

TOKENS = ["<pad>", *(f"word{i}" for i in range(22))]
OLD, LAST_2, NEW = "keras-2.2.4", "tf_keras-2.22.0", "keras-3.16.0"
WHOLE = [(OLD, ".h5"), (LAST_2, ".h5"), (LAST_2, ".keras"), (NEW, ".h5"), (NEW, ".keras")]
WEIGHTS = [(OLD, "_weights.h5"), (LAST_2, "_weights.h5"), (LAST_2, ".weights.h5")]
WEIGHTS += [(NEW, ".weights.h5")]
DEFAULT = ["lstm", "gru", "cell", "stateful", "one_hot_last"]
OTHERS = ["lstm_hard", "gru_before", "gru_before_hard", "gru_after_hard", "gru_no_bias"]
OTHERS += ["simple_relu", "functional", "projection"]
REFUSED = {
    "relu_head": r"(?s)\(Dense\) has the activation relu.*load.decoder=none",
    "relu_lstm": r"\(LSTM\) has the activation relu",
    "backwards": "go_backwards",
    "bidirectional": r"\(Bidirectional\)",
    "norm": r"\(BatchNormalization\)",
    "squashed": r"its layers are .*\(Activation\), dense",
    "dense_below": r"its layers are .*\(Dense\), lstm",
    "mixed_gates": "mixes kinds",
    "residual": r"\(Add\)",
    "twice": "does not read just the output of",
    "scalar_input": "each token as one number",
    "classifier": "does not predict the next token",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    for version in (OLD, LAST_2, NEW):
        with tarfile.open(Path(__file__).parents[1] / "keras" / f"{version}.tar.xz") as archive:
            archive.extractall(folder / version, filter="data")
    return folder


def assert_as_keras(model, folder, name):
    expected = json.loads((folder / f"{name}.expected").read_text())
    ids, network = expected["ids"], model.network
    rows = [[*ids[: n + 1], token] for n in range(len(ids)) for token in range(len(TOKENS))]
    scores = network.score(rows, [[len(row) - 1] for row in rows]).nansum(1).view(len(ids), -1)
    np.testing.assert_allclose(scores, np.log(expected["probabilities"]), atol=2e-5, err_msg=name)


@pytest.mark.parametrize(("version", "suffix"), WHOLE)
def test_a_whole_model_gives_the_probabilities_that_keras_gives(files, warnings, version, suffix):
    for name in DEFAULT + OTHERS:
        assert_as_keras(load(files / version / f"{name}{suffix}", TOKENS), files / version, name)
        assert ["a window" in w for w in warnings] == [True] * (name == "one_hot_last")
        warnings.clear()


@pytest.mark.parametrize(("version", "suffix"), WEIGHTS)
def test_weights_alone_are_read_with_their_versions_defaults(files, warnings, version, suffix):
    for name in DEFAULT + (["cudnn_lstm", "cudnn_gru"] if version == OLD else ["subclassed"]):
        assert_as_keras(load(files / version / f"{name}{suffix}", TOKENS), files / version, name)
        assert "load.keras_config" in warnings.pop()
    hard = f"hard_sigmoid_keras{3 if version == NEW else 2}"
    for name, settings in {
        "gru_before_hard": {"gate_activation": hard},
        "gru_no_bias": {"gate_activation": "sigmoid", "reset_after": False},
        "simple_relu": {"nonlinearity": "relu"},
    }.items():
        model = load(files / version / f"{name}{suffix}", TOKENS, **settings)
        assert_as_keras(model, files / version, name)
    assert warnings == []


@pytest.mark.parametrize(("version", "suffix"), WEIGHTS)
def test_weights_with_their_description_are_read_exactly(files, version, suffix):
    for name in DEFAULT + OTHERS:
        stem = files / version / name
        model = load(f"{stem}{suffix}", TOKENS, keras_config=f"{stem}.json")
        assert_as_keras(model, files / version, name)
    with pytest.raises(CheckpointError):
        load(f"{stem}{suffix}", TOKENS, keras_config=str(stem.with_name("lstm.json")))


@pytest.mark.parametrize("name", ["cudnn_lstm", "cudnn_gru"])
def test_the_cudnn_layout_is_read_as_keras_converts_it(files, name):
    assert_as_keras(load(files / OLD / f"{name}.h5", TOKENS), files / OLD, name)


@pytest.mark.parametrize(("version", "suffix"), WHOLE)
def test_what_we_would_not_compute_exactly_is_refused_by_name(files, version, suffix):
    for name, cause in REFUSED.items():
        with pytest.raises(CheckpointError, match=cause):
            load(files / version / f"{name}{suffix}", TOKENS)


@pytest.mark.parametrize(("version", "suffix"), WEIGHTS)
def test_weights_alone_are_refused_where_they_show_a_doubt(files, version, suffix):
    for name, cause in {
        "relu_head": "whether dense(_1)? has an activation",
        "gru_no_bias": "load.reset_after",
        "bidirectional": "the layer bidirectional",
        "norm": "the layer batch_normalization",
        "residual": "the layer add",
    }.items():
        with pytest.raises(CheckpointError, match=cause):
            load(files / version / f"{name}{suffix}", TOKENS)


def test_a_head_that_we_do_not_compute_can_be_left_off(files):
    for name in ("relu_head", "norm", "classifier"):
        model = load(files / NEW / f"{name}.keras", TOKENS, decoder="none")
        assert model.network.describe() == "1 x 6 LSTM, 23 tokens, embedding 5, no decoder"


def test_a_setting_cannot_contradict_the_file(files):
    with pytest.raises(SettingError, match="the file gives hard_sigmoid_keras3"):
        load(files / NEW / "lstm_hard.keras", TOKENS, gate_activation="sigmoid")


def test_a_word_at_the_id_that_keras_masks_is_refused(files, words):
    with pytest.raises(CheckpointError, match=r"mask_zero.*\n.*vocab="):
        load(files / NEW / "functional.keras", words)


@pytest.mark.parametrize(("version", "cause"), [("1.2.2", "Keras 1"), ("2.2.4-tf", "TensorFlow 1")])
def test_a_version_that_does_not_settle_the_reading_is_refused(files, tmp_path, version, cause):
    path = shutil.copy(files / OLD / "lstm_weights.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = version
    with pytest.raises(CheckpointError, match=cause):
        load(path, TOKENS)


def test_an_unpacked_model_keeps_its_description(files, tmp_path):
    zipfile.ZipFile(files / NEW / "gru_before_hard.keras").extractall(tmp_path)
    assert_as_keras(load(tmp_path, TOKENS), files / NEW, "gru_before_hard")


def test_our_own_format_keeps_the_kind_of_cell(files, tmp_path):
    native.save(load(files / OLD / "gru_before_hard.h5", TOKENS), tmp_path / "ours.ckpt")
    assert_as_keras(load(tmp_path / "ours.ckpt"), files / OLD, "gru_before_hard")


@pytest.mark.parametrize(
    "name", ["weights.{:02}-{}.hdf5", "ckpt_{}.weights.h5", "epoch{}.keras", "model-{:02}-{}.h5"]
)
def test_the_files_of_model_checkpoint_are_a_series(files, tmp_path, name):
    for epoch, loss in ((1, 2.51), (2, 2.12), (10, 1.97)):
        shutil.copy(files / NEW / "lstm.h5", tmp_path / name.format(epoch, loss))
    assert [snapshot.step for snapshot in find_series(tmp_path)] == [1, 2, 10]


@pytest.mark.parametrize("name", ["lstm.h5", "lstm.keras"])
def test_a_file_that_is_cut_short_is_said_to_be(files, tmp_path, name):
    (tmp_path / name).write_bytes((files / NEW / name).read_bytes()[:-2000])
    with pytest.raises(CheckpointError, match="truncated"):
        load(tmp_path / name, TOKENS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": (3,)}, "not one that Keras saved"),
        ({"shape": (2**20, 2**20), "chunks": (8, 8)}, "far more than the file has"),
        ({"shape": (3,), "external": [("beside.bin", 0, 12)]}, "in other files"),
    ],
)
def test_other_hdf5_files_are_refused_unread(tmp_path, options, cause):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.create_dataset("values", dtype="f4", **options)
    with pytest.raises(CheckpointError, match=cause):
        load(tmp_path / "other.h5", TOKENS)


def test_a_tensorflow_checkpoint_and_a_missing_extra_get_their_cures(files, tmp_path, monkeypatch):
    (tmp_path / "ckpt_10.index").write_bytes(b"\0" * 64)
    with pytest.raises(CheckpointError, match="TensorFlow checkpoint"):
        load(tmp_path / "ckpt_10.index", TOKENS)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(SettingError, match=r"lm-dynamics\[keras\]"):
        load(files / NEW / "lstm.keras", TOKENS)
