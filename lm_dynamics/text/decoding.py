"""From bytes to text: the one place where encodings and compression are handled."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, TextIO

import chardet

from lm_dynamics.errors import DataError
from lm_dynamics.text import limits

_DETECTION_BYTES = 100_000_000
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


def read_decoded(path: str | Path, encoding: str | None = None) -> str:
    """The text of a small file, with `\\n` for every line ending and no byte order mark."""
    file = File(Path(path).expanduser())
    with open_bytes(file) as stream:
        size = file.path.stat().st_size
        data = stream.read(limits.SMALL_FILE_BYTES + 1) if size <= limits.SMALL_FILE_BYTES else b""
    if max(size, len(data)) > limits.SMALL_FILE_BYTES:  # packed, or unpacked
        raise DataError(f"{file} is over {limits.SMALL_FILE_BYTES:,} bytes. Use a part of it.")
    encoding = encoding or _detect(data[:_DETECTION_BYTES], file)
    with _decoded(io.BytesIO(data), encoding, file) as text:
        return text.read().removeprefix("\ufeff")


def detect_encoding(file: File) -> str:
    """The encoding of a file of any size."""
    with open_bytes(file) as stream:
        return _detect(stream.read(_DETECTION_BYTES), file)


@contextmanager
def open_text(file: File, encoding: str) -> Iterator[TextIO]:
    """A stream of the file's text. Whatever goes wrong while it is read is a `DataError`."""
    with open_bytes(file) as stream, _decoded(stream, encoding, file) as text:
        yield text


def _detect(data: bytes, file: File) -> str:
    encoding = chardet.detect(data, max_bytes=len(data))["encoding"] if data else "utf-8"
    if encoding is None:
        raise NotTextError(
            f"{file} holds binary data, not text. Save it as plain text or, if it is text, "
            "name its encoding: data.encoding=NAME"
        )
    return encoding


@contextmanager
def _decoded(stream: IO[bytes], encoding: str, file: File) -> Iterator[TextIO]:
    try:
        text = io.TextIOWrapper(stream, encoding)
    except LookupError:
        raise DataError(
            f"{encoding!r} is not an encoding. Set data.encoding to one such as utf-8 or cp1252."
        ) from None
    try:
        yield text
    except UnicodeError as error:
        raise DataError(
            f"{file} is not valid {encoding} ({getattr(error, 'reason', error)}). "
            "Name its encoding: data.encoding=NAME"
        ) from None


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
        self._left = max(
            limits.EXPANSION_FREE_BYTES, limits.EXPANSION_RATIO * file.path.stat().st_size
        )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), 1 << 20))
        self._left -= len(data)
        if self._left < 0:
            raise DataError(
                f"{self._file} unpacks to over {limits.EXPANSION_RATIO} times its size, which "
                "real text does not. If you trust it, unpack it first."
            )
        buffer[: len(data)] = data
        return len(data)
