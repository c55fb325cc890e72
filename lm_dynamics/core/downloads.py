"""The papers' model, corpora and stimuli by name: downloaded once, checked and cached."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from lm_dynamics.core.cache import cached_folder
from lm_dynamics.core.errors import StorageError

Kind = Literal["checkpoint", "vocab", "text", "corpus", "treebank", "pairs", "reading"]

MIRROR_VARIABLE = "LM_DYNAMICS_MIRROR"
TIMEOUT_SECONDS = 30
RETRIES = 3
SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Remote:
    """One file on a server. `sha256` is None where none is published or the bytes change."""

    url: str
    sha256: str | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name


_GULORDAVA = "https://dl.fbaipublicfiles.com/colorless-green-rnns"
_GULORDAVA_VOCAB = Remote(f"{_GULORDAVA}/training-data/English/vocab.txt")
_WIKITEXT = "https://wikitext.smerity.com"
_UD = "https://raw.githubusercontent.com/UniversalDependencies"
_BLIMP = (
    "https://raw.githubusercontent.com/alexwarstadt/blimp/3e56b06fcabca9b30822fc66435fca6b1aa40bb1"
)
_BLIMP_SUMS = Path(__file__).with_name("blimp.sha256").read_text("ascii").splitlines()

_TEXTS = {
    "anna_karenina": (Remote("https://www.gutenberg.org/cache/epub/1399/pg1399.txt"),),
    "wikitext2": (
        Remote(
            f"{_WIKITEXT}/wikitext-2-v1.zip",
            "92675f1d63015c1c8b51f1656a52d5bdbc33aafa60cc47a218a66e7ee817488c",
        ),
    ),
    "wikitext103": (
        Remote(
            f"{_WIKITEXT}/wikitext-103-v1.zip",
            "242ba0f20b329cfdf1ccc61e9e9e5b59becf189db7f7a81cd2a0e2fc31539590",
        ),
    ),
    "gulordava": tuple(
        Remote(f"{_GULORDAVA}/training-data/English/{split}.txt") for split in SPLITS
    ),
}

CATALOGUE: dict[Kind, dict[str, tuple[Remote, ...]]] = {
    "checkpoint": {
        "gulordava": (
            Remote(f"{_GULORDAVA}/best-models/English/hidden650_batch128_dropout0.2_lr20.0.pt"),
            _GULORDAVA_VOCAB,  # a model finds the vocabulary that lies beside it
        )
    },
    "vocab": {"gulordava": (_GULORDAVA_VOCAB,)},
    "text": _TEXTS,
    "corpus": _TEXTS,
    "treebank": {
        "ewt": (
            Remote(
                f"{_UD}/UD_English-EWT/r2.16/en_ewt-ud-train.conllu",
                "3fb78e2b55482c8ee00caa653af436c88c9e5bc9a73ce26e4ae3ddc79d2b7e7b",
            ),
        )
    },
    "pairs": {
        "blimp": tuple(
            Remote(f"{_BLIMP}/data/{name}", sha256) for sha256, name in map(str.split, _BLIMP_SUMS)
        )
    },
    "reading": {
        "provo": (  # Luke & Christianson's eye tracking, as Pimentel & Meister averaged it
            Remote(
                "https://raw.githubusercontent.com/tpimentelms/probability-of-a-word-experiments/"
                "0ab86f34fd8b011e686edaecedb6e366b9545dfd/checkpoints/rt/merged_data/"
                "provo-gpt2-small.tsv",
                "1b91ac02c4f03806dda4127d70f01a56b5f12dfda9f46fd25653a473270a7099",
            ),
        )
    },
}


def resolve(name_or_path: str | Path, kind: Kind) -> Path:
    """The local path of a file, a folder or a known name, which is downloaded if need be."""
    path = Path(os.path.expanduser(name_or_path))  # noqa: PTH111  (Path's raises for `~$a.txt`)
    remotes = CATALOGUE[kind].get(str(name_or_path))
    if remotes is None or path.exists():
        return path

    def build(folder: Path) -> None:
        for remote in remotes:
            _download(remote, folder / remote.name)
            if remote.name.endswith(".zip"):
                _unpack_splits(folder / remote.name)

    key = {remote.url: remote.sha256 for remote in remotes}
    folder = cached_folder("downloads", key, build)
    is_folder = kind == "pairs" or (folder / "train.txt").exists()
    return folder if is_folder else folder / remotes[0].name


def _download(remote: Remote, target: Path) -> None:
    # Imported here: most runs download nothing.
    import pooch
    import requests

    mirror = os.environ.get(MIRROR_VARIABLE)
    url = f"{mirror.rstrip('/')}/{remote.name}" if mirror else remote.url
    cure = f"Try again, or fetch {remote.url} yourself and pass its path in place of the name."
    name = target.name
    files = pooch.Pooch(target.parent, "", {name: None}, {name: url}, retry_if_failed=RETRIES)
    downloader = pooch.HTTPDownloader(
        progressbar=True,
        chunk_size=2**16,
        timeout=TIMEOUT_SECONDS,
        headers={"User-Agent": "lm-dynamics"},  # WikiText's host refuses the default one
    )
    try:
        files.fetch(name, downloader=downloader)
    except requests.HTTPError as error:
        raise StorageError(f"the server refused the download: {error}.\n{cure}") from error
    except requests.exceptions.ChunkedEncodingError as error:
        raise StorageError(f"the download of {url} was cut off.\n{cure}") from error
    except requests.RequestException as error:
        cause = f"could not download {url} ({type(error).__name__}). Is this machine offline?"
        raise StorageError(f"{cause}\n{cure}") from error
    # Pooch makes the file private to its owner, but a cache may serve several users.
    target.chmod(target.parent.stat().st_mode & 0o666)

    # Without a checksum, a proxy's login page would be cached for good.
    if target.stat().st_size == 0 or is_web_page(target):
        raise StorageError(f"{url} sent a web page or nothing in place of the file.\n{cure}")
    if remote.sha256 and (digest := pooch.file_hash(str(target))) != remote.sha256:
        cause = f"{url} has the wrong checksum: SHA-256 {digest}, not {remote.sha256}."
        raise StorageError(f"{cause}\n{cure}")


def is_web_page(path: Path) -> bool:
    """Whether a file is what a server sends in place of a download: HTML, or an XML error."""
    with path.open("rb") as file:
        start = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    return start.startswith((b"<!doctype html", b"<html", b"<?xml"))


def _unpack_splits(archive: Path) -> None:
    """Replace a WikiText archive with train.txt, valid.txt and test.txt."""
    with zipfile.ZipFile(archive) as members:
        by_name = {PurePosixPath(member.filename).name: member for member in members.infolist()}
        for split in SPLITS:
            member = by_name[f"wiki.{split}.tokens"]
            member.filename = f"{split}.txt"
            members.extract(member, archive.parent)
    archive.unlink()
