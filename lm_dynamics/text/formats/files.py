"""From bytes to text: the one place where encodings and compression are handled."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, TextIO

import chardet

from lm_dynamics.errors import DataError, warn

ENCODING_SETTING = "data.encoding"

SMALL_FILE_BYTES = 1_000_000_000
"""The largest file that is read whole: a vocabulary, a treebank or stimuli."""
EXPANSION_RATIO = 200
"""The highest ratio of unpacked to packed size. Real text reaches 3 to 10."""
EXPANSION_FREE_BYTES = 64_000_000
"""Up to this unpacked size any ratio is accepted."""

_DETECTION_BYTES = 100_000_000
_CUT_SHORT = ("unexpected end of data", "truncated data", "incomplete multibyte sequence")
# UTF-8 that is read as another encoding shows as several non-ASCII characters in a row.
_TELLING = [re.compile(r"[^\x00-\x7f]{2}"), re.compile(r"[^\x00-\x7f]")]
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


class NotTextError(DataError):
    """The file holds something other than text. In a folder, such a file is skipped."""


@dataclass(frozen=True)
class File:
    """A file on disk, or one member of a zip archive."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return str(self.path / self.member if self.member else self.path)

    @property
    def suffix(self) -> str:
        """The suffix that tells the format: `.jsonl` for `a.jsonl.gz`."""
        name = PurePosixPath((self.member or self.path.name).lower())
        return PurePosixPath(name.stem).suffix if name.suffix in _DECOMPRESSORS else name.suffix


def read_decoded(
    path: str | Path, encoding: str | None = None, setting: str = ENCODING_SETTING
) -> str:
    """The text of a small file, with `\\n` for every line ending and no byte order mark.

    Messages name `setting` as the way to give the encoding.
    """
    file = File(Path(path).expanduser())
    with open_bytes(file) as stream:
        size = file.path.stat().st_size
        data = stream.read(SMALL_FILE_BYTES + 1) if size <= SMALL_FILE_BYTES else b""
    if max(size, len(data)) > SMALL_FILE_BYTES:  # packed, or unpacked
        raise DataError(f"{file} is over {SMALL_FILE_BYTES:,} bytes. Use a part of it.")
    encoding = encoding or _detect(data[:_DETECTION_BYTES], file, setting, warn)
    with _decoded(io.BytesIO(data), encoding, file, setting) as text:
        return text.read().removeprefix("\ufeff")


def detect_encoding(
    file: File, setting: str = ENCODING_SETTING, report: Callable[[str], None] = warn
) -> str:
    """The encoding of a file of any size. One that is only a guess is reported."""
    with open_bytes(file) as stream:
        return _detect(stream.read(_DETECTION_BYTES), file, setting, report)


@contextmanager
def open_text(file: File, encoding: str) -> Iterator[TextIO]:
    """A stream of the file's text. Whatever goes wrong while it is read is a `DataError`."""
    with open_bytes(file) as stream, _decoded(stream, encoding, file, ENCODING_SETTING) as text:
        yield text


def _detect(data: bytes, file: File, setting: str, report: Callable[[str], None]) -> str:
    encoding = chardet.detect(data, max_bytes=len(data))["encoding"] if data else "utf-8"
    if encoding is None:
        raise NotTextError(
            f"{file} holds binary data, not text. Save it as plain text or, if it is text, "
            f"name its encoding: {setting}=NAME"
        )
    if not codecs.lookup(encoding).name.startswith(("ascii", "utf")):
        # No folder is named, since a cached corpus repeats its warnings wherever it has moved.
        report(
            f"{file.member or file.path.name} is not valid UTF-8 and was read as {encoding}, which "
            f"is a guess: it gives {_telling_word(data.decode(encoding, 'replace'))!r}. If that is "
            f"wrong, name the encoding: {setting}=NAME. For UTF-8 with a stray or missing byte, "
            f"{setting}=utf-8 shows where to repair it."
        )
    return encoding


def _telling_word(text: str) -> str:
    """A word that shows whether the text was decoded rightly."""
    at = next((found.start() for p in _TELLING if (found := p.search(text))), 0)
    before, after = text[max(0, at - 20) : at], text[at : at + 20]
    return re.split(r"[ \t\r\n]", before)[-1] + re.split(r"[ \t\r\n]", after)[0]


@contextmanager
def _decoded(stream: IO[bytes], encoding: str, file: File, setting: str) -> Iterator[TextIO]:
    try:
        text = io.TextIOWrapper(stream, encoding)
    except LookupError:
        raise DataError(
            f"{encoding!r} is not an encoding. Set {setting} to one such as utf-8 or cp1252."
        ) from None
    try:
        yield text
    except UnicodeError as error:
        raise DataError(_undecodable(error, encoding, file, setting)) from None


def _undecodable(error: UnicodeError, encoding: str, file: File, setting: str) -> str:
    fault = str(error)
    if isinstance(error, UnicodeDecodeError):
        if error.reason in _CUT_SHORT:
            return (
                f"{file} ends in the middle of a {encoding} character, so it was cut short. Copy "
                "or download it again or, if you cut it yourself, cut it at the end of a line."
            )
        near = error.object[max(0, error.start - 30) : error.end + 30].decode(encoding, "replace")
        fault = f"byte 0x{error.object[error.start]:02x} in {near!r}"
    return (
        f"{file} is not valid {encoding} ({fault}). Repair that place or, if the whole file has "
        f"another encoding, name it: {setting}=NAME"
    )


@contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    """A stream of the file's bytes, unpacked if it is compressed."""
    try:
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(file.path.open("rb"))
            if file.member:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                if archive.getinfo(file.member).flag_bits & 1:
                    raise DataError(f"{file.path} is protected by a password. Unpack it first.")
                stream = stack.enter_context(archive.open(file.member))
            decompress = _DECOMPRESSORS.get(Path(file.member or file.path).suffix.lower())
            if decompress:
                stream = stack.enter_context(decompress(stream))
            if file.member or decompress:
                stream = io.BufferedReader(_BoundedExpansion(stream, file))
            yield stream
    except FileNotFoundError:
        raise DataError(f"{file} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise DataError(f"{file} is a folder. Name a file.") from None
    except PermissionError:
        raise DataError(f"{file} may not be read. Check its permissions.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{file} is damaged or cut short ({error}). Copy or download it again."
        ) from None


class _BoundedExpansion(io.RawIOBase):
    """Stops a small compressed file from unpacking without end."""

    def __init__(self, stream: IO[bytes], file: File) -> None:
        self._stream = stream
        self._file = file
        self._left = max(EXPANSION_FREE_BYTES, EXPANSION_RATIO * file.path.stat().st_size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), 1 << 20))
        self._left -= len(data)
        if self._left < 0:
            raise DataError(
                f"{self._file} unpacks to over {EXPANSION_RATIO} times its size, which "
                "real text does not. If you trust it, unpack it first."
            )
        buffer[: len(data)] = data
        return len(data)
