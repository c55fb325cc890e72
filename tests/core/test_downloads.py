import hashlib
import io
import socket
import stat
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.downloads import CATALOGUE, MIRROR_VARIABLE, Remote, resolve
from lm_dynamics.core.errors import StorageError
from lm_dynamics.text.pairs import read_pairs


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["User-Agent"]))
        body = server.files.get(Path(self.path).name)
        if not self.path.startswith("/moved/"):
            self.send_response(302)
            self.send_header("Location", f"/moved{self.path}")
            self.end_headers()
        elif body is None:
            self.send_error(404)
        elif server.failures:
            self.fail(server.failures.pop(), body)
        else:
            self.send_response(200)
            self.send_header("Content-Length", str(len(body) + server.missing_bytes))
            self.end_headers()
            self.wfile.write(body)

    def fail(self, how, body):
        if how == "busy":
            self.send_error(503)
        elif how == "cut off":
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:5])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """A mirror on loopback that redirects every request once. No test here can reach another."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.missing_bytes = {}, [], 0
        server.failures, server.pauses = [], []
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=server.pauses.append))
        monkeypatch.setenv(MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("LM_DYNAMICS_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def kept_bytes(folder):
    """Under any name, a temporary one too."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_name_is_downloaded_once_through_a_redirect(server, capsys):
    server.files["pg1399.txt"] = b"Happy families"
    assert resolve("anna_karenina", "text").read_bytes() == b"Happy families"
    assert resolve("anna_karenina", "corpus").read_bytes() == b"Happy families"
    assert server.requests == [("/pg1399.txt", "lm-dynamics"), ("/moved/pg1399.txt", "lm-dynamics")]
    assert "100%" in capsys.readouterr().err


def test_paths_are_not_downloaded_even_when_named_like_a_download(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("ewt").touch()
    assert resolve("ewt", "treebank") == Path("ewt")
    assert resolve("~/absent.txt", "text") == tmp_path / "absent.txt"
    assert resolve("wikitext2", "checkpoint") == Path("wikitext2")
    assert server.requests == []


@pytest.mark.parametrize("failure", ["busy", "cut off", "no answer"])
def test_a_download_is_tried_again_after_a_pause(server, failure):
    server.files["pg1399.txt"], server.failures = b"Happy families", [failure] * 3
    path = resolve("anna_karenina", "text")
    assert path.read_bytes() == b"Happy families" and list(path.parent.iterdir()) == [path]
    assert len(server.pauses) == 3


def test_a_download_is_given_up_after_four_tries(server):
    server.files["pg1399.txt"], server.failures = b"Happy families", ["busy"] * 10
    with pytest.raises(StorageError, match="503"):
        resolve("anna_karenina", "text")
    assert len(server.failures) == 6


def test_a_download_has_the_permissions_of_any_new_file(server):
    server.files["pg1399.txt"] = b"Happy families"
    Path("new").touch()
    modes = [path.stat().st_mode for path in (resolve("anna_karenina", "text"), Path("new"))]
    assert stat.filemode(modes[0]) == stat.filemode(modes[1])


def test_a_cut_off_transfer_leaves_nothing_and_can_be_repeated(server, tmp_path):
    server.files["pg1399.txt"], server.missing_bytes = b"Happy families", 100
    with pytest.raises(StorageError, match="cut off"):
        resolve("anna_karenina", "text")
    assert not kept_bytes(tmp_path)
    server.missing_bytes = 0
    assert resolve("anna_karenina", "text").read_bytes() == b"Happy families"


@pytest.mark.parametrize(
    ("body", "cause"),
    [(b"other bytes", "wrong checksum"), (b"<!DOCTYPE html>Sign in", "web page"), (None, "404")],
)
def test_the_wrong_file_is_refused_and_not_kept(server, tmp_path, body, cause):
    server.files["en_ewt-ud-train.conllu"] = body
    with pytest.raises(StorageError, match=cause):
        resolve("ewt", "treebank")
    assert not kept_bytes(tmp_path)


def test_offline_says_how_to_fetch_the_file_by_hand(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, but not listening
        monkeypatch.setenv(MIRROR_VARIABLE, f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(StorageError, match=r"offline\?\n.*fetch https://.*pg1399\.txt"):
            resolve("anna_karenina", "text")


def test_the_treebanks_checksum_is_that_of_the_real_file(server, shared_data):
    name = "en_ewt-ud-train.conllu"
    server.files[name] = (shared_data / "ud" / name).read_bytes()
    assert resolve("ewt", "treebank").read_bytes() == server.files[name]


def test_wikitext_is_unpacked_into_its_splits(server, monkeypatch):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        for split in ("train", "valid", "test"):
            members.writestr(f"wikitext-2/wiki.{split}.tokens", split)
    data = server.files["wikitext-2-v1.zip"] = archive.getvalue()
    remote = Remote(CATALOGUE["corpus"]["wikitext2"][0].url, hashlib.sha256(data).hexdigest())
    monkeypatch.setitem(CATALOGUE["corpus"], "wikitext2", (remote,))
    outcome = {file.name: file.read_text() for file in resolve("wikitext2", "corpus").iterdir()}
    assert outcome == {"train.txt": "train", "valid.txt": "valid", "test.txt": "test"}


def test_blimp_is_a_folder_of_checked_files(server, monkeypatch):
    remotes = CATALOGUE["pairs"]["blimp"]
    assert len({remote.name for remote in remotes}) == len({r.sha256 for r in remotes}) == 67
    line = b'{"sentence_good": "It is.", "sentence_bad": "It are."}\n'
    server.files |= {remote.name: line for remote in remotes}
    with pytest.raises(StorageError, match="wrong checksum"):
        read_pairs("blimp")
    some = tuple(Remote(remote.url, hashlib.sha256(line).hexdigest()) for remote in remotes[:2])
    monkeypatch.setitem(CATALOGUE["pairs"], "blimp", some)
    tasks = [pair.task for pair in read_pairs("blimp")]
    assert tasks == ["adjunct_island", "anaphor_gender_agreement"]


def test_blimps_checksums_are_those_of_the_published_files(shared_data):
    sums = {remote.name: remote.sha256 for remote in CATALOGUE["pairs"]["blimp"]}
    files = list((shared_data / "pairs" / "blimp").iterdir())
    assert [sums[f.name] == hashlib.sha256(f.read_bytes()).hexdigest() for f in files] == [
        True
    ] * 12


def test_gulordavas_corpus_is_a_folder_of_splits(server):
    server.files |= dict.fromkeys(["train.txt", "valid.txt", "test.txt"], b"It is . <eos>")
    assert {file.name for file in resolve("gulordava", "corpus").iterdir()} == set(server.files)


def test_gulordavas_model_brings_its_own_vocabulary(server):
    model = io.BytesIO()
    torch.save(nn.ModuleList([nn.Embedding(3, 2), nn.LSTM(2, 4), nn.Linear(4, 3)]), model)
    server.files["hidden650_batch128_dropout0.2_lr20.0.pt"] = model.getvalue()
    server.files["vocab.txt"] = b"She\n<eos>\n<unk>"
    assert load("gulordava").vocabulary.tokens == ("She", "<eos>", "<unk>")
