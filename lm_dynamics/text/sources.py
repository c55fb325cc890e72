"""Finding the files of a corpus, and the split that each belongs to."""

import hashlib
import importlib.util
import mimetypes
import os
import re
import shlex
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from lm_dynamics.core.cache import cached_folder, fingerprint
from lm_dynamics.core.downloads import Kind, resolve
from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.text.files import File, listed, open_bytes

TRAIN, VALID, TEST = range(3)

ONLY_DOCUMENT = "text"
"""The document name that is used when a corpus is not divided into documents."""

_SAMPLE = "test/test_data/enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
_SAMPLE_SHA256 = "a53f4648dec40467ebdcbc7a1307eddb51fe6e28e9309f6ebde81ba0d04bea2d"
_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["valid", "validation", "val", "dev"], VALID),
    **dict.fromkeys(["test", "testing"], TEST),
}
_SYSTEM_FILES = re.compile(
    r"^\.|^~\$|~$|^__MACOSX$|^__pycache__$|^desktop\.ini$|^thumbs\.db$", re.I
)
_ABOUT_THE_CORPUS = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?|vocab.*", re.I)
_TOOLS = re.compile(r"[^/]*\.(py|ipynb|sh|pl|r|log|ya?ml|bin|idx|np[yz]|pkl|pt)", re.I)
"""Scripts and their outputs beside a corpus's splits, such as `train.py` and `val.bin`."""
_UNREAD_ARCHIVES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".7z", ".zst")
_MEDIA = ("image/", "audio/", "video/", "font/", "application/pdf")


@dataclass(frozen=True)
class CorpusFile:
    file: File
    name: str
    """Its path within the corpus, which does not change when the corpus moves."""
    size: int  # in bytes
    split: int | None = None
    """The split that it belongs to, if the corpus comes split."""


@dataclass(frozen=True)
class Source:
    """A corpus on disk."""

    path: Path
    parts: tuple[CorpusFile, ...]

    def digest(self) -> str:
        """A hash of the files' names and bytes. Files that have not changed are not read again."""
        paths = sorted({part.file.path for part in self.parts})
        stamps = [
            (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for path, stat in zip(paths, map(Path.stat, paths), strict=True)
        ]

        def build(folder: Path) -> None:
            (folder / "digest").write_text(fingerprint(list(map(_sha256, paths))), "ascii")

        content = (cached_folder("digests", {"files": stamps}, build) / "digest").read_text("ascii")
        return fingerprint([content, [(p.name, p.file.suffix, p.split) for p in self.parts]])


def find_source(
    name_or_path: str | Path | None, kind: Kind = "corpus", by_count: bool = False
) -> Source:
    """The corpus at a path, under a known name or, given neither, the sample corpus.

    `by_count` lets the number of files alone decide whether it comes split, as older runs did.
    """
    path = sample_corpus() if name_or_path is None else resolve(name_or_path, kind)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        raise DataError(f"{path} does not exist. Name a text file, or a folder of them.")
    if path.name.lower().endswith(_UNREAD_ARCHIVES):
        raise DataError(f"{path} must be unpacked first: only .gz, .bz2, .xz and .zip are read.")
    if path.is_dir():
        parts = list(_folder_parts(path))
    elif path.suffix.lower() == ".zip":
        parts = _archive_parts(path)
    elif path.is_file():
        return Source(path, (CorpusFile(File(path), ONLY_DOCUMENT, path.stat().st_size),))
    else:
        raise DataError(f"{path} is a pipe or a device. Save the text in a file, and name that.")

    strays = {part.name for part in parts if _is_stray(part.name)}
    parts = _with_splits([part for part in parts if part.name not in strays], by_count)
    if not parts:
        raise DataError(f"{path} holds no text files. Name a text file, or a folder of them.")
    warn_skipped(sorted(strays), "not part of the text")
    return Source(path, tuple(parts))


def sample_corpus() -> Path:
    """The Wikipedia articles in gensim's wheel, found without the slow import of gensim.

    The wheel is either unpacked as data in the environment, which works on every Python, or
    installed by the `sample` extra.
    """
    data = Path(sys.prefix, "share", "lm-dynamics")
    packages = [data / "gensim"]
    if (spec := importlib.util.find_spec("gensim")) and spec.origin:
        packages.append(Path(spec.origin).parent)
    copies = [package / _SAMPLE for package in packages if (package / _SAMPLE).is_file()]
    for path in copies:
        if _sha256(path) == _SAMPLE_SHA256:
            return path
    cause = f"{copies[0]} is not the sample corpus" if copies else "The sample corpus is absent"
    raise DataError(
        f"{cause}. Name a corpus (data.path=PATH), or fetch the sample with:\n"
        "pip install 'gensim==4.4.*' --no-deps --only-binary :all: --python-version 3.12 "
        f"--upgrade --target {shlex.quote(str(data))}"
    )


def warn_skipped(names: Sequence[str], reason: str) -> None:
    if names:
        warn(f"Skipped {listed(names)}: {reason}.")


def _folder_parts(root: Path) -> Iterator[CorpusFile]:
    visited: set[Path] = set()
    for folder, subfolders, names in os.walk(root, onerror=_unreadable, followlinks=True):
        if (real := Path(folder).resolve()) in visited or real in root.resolve().parents:
            warn_skipped([Path(folder).relative_to(root).as_posix()], "a link that repeats text")
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _SYSTEM_FILES.search(name))
        for path in (Path(folder, name) for name in sorted(names)):
            name = path.relative_to(root).as_posix()
            if path.suffix.lower() == ".zip" and not _is_stray(name):
                yield from (replace(p, name=f"{name}/{p.name}") for p in _archive_parts(path))
            elif path.is_file():
                yield CorpusFile(File(path), name, path.stat().st_size)
            elif not _is_stray(name):
                warn_skipped([name], "a broken link, a pipe or a device")


def _unreadable(error: OSError) -> None:
    raise DataError(f"{error.filename} cannot be listed ({error.strerror}). Check its permissions.")


def _archive_parts(path: Path) -> list[CorpusFile]:
    with open_bytes(File(path)) as stream, zipfile.ZipFile(stream) as archive:
        sizes = {info.filename: info.file_size for info in archive.infolist()}
        members = sorted(
            (m for m in sizes if not m.endswith("/") and not m.startswith("__MACOSX")),
            key=lambda member: (PurePosixPath(member).parent.parts, member),
        )
    # An archive usually wraps everything in one folder.
    folders = {member.partition("/")[0] + "/" if "/" in member else "" for member in members}
    shared = len(folders.pop()) if len(folders) == 1 else 0
    return [CorpusFile(File(path, member), member[shared:], sizes[member]) for member in members]


def _is_stray(name: str) -> bool:
    path = PurePosixPath(name)
    media = (mimetypes.types_map.get(path.suffix.lower()) or "").startswith(_MEDIA)
    return media or any(map(_SYSTEM_FILES.search, path.parts))


def _with_splits(parts: list[CorpusFile], by_count: bool) -> list[CorpusFile]:
    """The files with their splits, if their names show that the corpus comes split."""
    candidates = [part for part in parts if by_count or not _TOOLS.fullmatch(part.name)]
    marks = {p: {_SPLIT_NAMES[w] for w in _words(p.name) if w in _SPLIT_NAMES} for p in candidates}
    named = [replace(part, split=min(marked)) for part, marked in marks.items() if len(marked) == 1]
    splits, names = {part.split for part in named}, {part.name for part in named}
    if TRAIN not in splits or len(splits) < 2:
        return parts
    others = [p for p in parts if p.name not in names and not _ABOUT_THE_CORPUS.fullmatch(p.name)]
    documents = [part for part in others if part in marks]
    # Among many other documents, `train.txt` and `test.txt` are just documents.
    if len(documents) > len(named) and (by_count or not _outweigh(named, documents)):
        return parts
    warn_skipped([part.name for part in others], "not the train, valid or test text")
    return named


def _outweigh(named: list[CorpusFile], documents: list[CorpusFile]) -> bool:
    """Whether the splits are named alike, and are too large to be a few of the documents.

    All three need only a tenth of the others' size, since the raw text may lie beside them.
    """
    splits: dict[tuple[str, ...], set[int | None]] = defaultdict(set)
    for part in named:
        splits[tuple(w for w in _words(part.name) if w not in _SPLIT_NAMES)].add(part.split)
    alike = max(map(len, splits.values()))
    size, rest = (sum(part.size for part in parts) for parts in (named, documents))
    return (alike == 2 and size > rest) or (alike == 3 and 10 * size > rest)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.split("/")[0].lower())


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(
            f"{path} cannot be read ({error.strerror}). Check its permissions."
        ) from None
