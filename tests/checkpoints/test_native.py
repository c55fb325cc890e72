import errno
from pathlib import Path

import numpy as np
import pytest
import torch

from lm_dynamics import load
from lm_dynamics.checkpoints import native
from lm_dynamics.core.errors import CheckpointError, StorageError


@pytest.mark.parametrize("level", ["word", "char"])
def test_a_checkpoint_alone_gives_the_model_back(make_model, tmp_path, level):
    model = make_model("gru", (5, 9), level)
    native.save(model, tmp_path / "model.ckpt")
    again, tokens = load(tmp_path / "model.ckpt"), model.tokenize("The baker saw a tower.")
    assert again.tokenizer == model.tokenizer
    assert np.array_equal(again.log_probabilities(tokens), model.log_probabilities(tokens))


@pytest.mark.parametrize("choice", ["a", "none"])
def test_a_checkpoint_keeps_the_start_token_that_was_chosen(make_model, tmp_path, choice):
    native.save(load(make_model(), start_token=choice), tmp_path / "model.ckpt")
    assert load(tmp_path / "model.ckpt").tokenizer.start_choice == choice


def test_a_newer_format_asks_for_an_upgrade(make_model, tmp_path):
    native.save(make_model(), tmp_path / "new.ckpt", {"format_version": native.FORMAT_VERSION + 1})
    with pytest.raises(CheckpointError, match="newer lm-dynamics"):
        load(tmp_path / "new.ckpt")


def test_a_disk_that_fills_mid_save_leaves_the_previous_checkpoint_whole(make_model, tmp_path):
    path, first = tmp_path / "last.ckpt", make_model(widths=(64, 64))
    native.save(first, path)
    real_open = Path.open

    def open_on_a_small_disk(self, *arguments):
        file = real_open(self, *arguments)
        write = file.write

        def write_until_full(data):
            if file.tell() + len(data) > 20_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(data)

        file.write = write_until_full
        return file

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(Path, "open", open_on_a_small_disk)
        native.save(make_model(widths=(64, 64), seed=1), path)
    assert list(tmp_path.iterdir()) == [path]
    torch.testing.assert_close(load(path).network.state_dict(), first.network.state_dict())


def test_our_checkpoint_is_read_by_torch_after_its_checksums(make_model, tmp_path, monkeypatch):
    path, model = tmp_path / "model.ckpt", make_model()
    native.save(model, path)
    monkeypatch.delattr("lm_dynamics.checkpoints.pickles.unpickle")
    assert load(path).vocabulary == model.vocabulary
    data = bytearray(path.read_bytes())
    data[data.index(model.network.decoder.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=r"damaged.*checksum"):
        load(path)
