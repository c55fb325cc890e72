"""Opening a file as text, whether it is plain, compressed or a member of a zip archive."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, TextIO

import chardet

from lm_dynamics.core.errors import DataError, warn

ENCODING_SETTING = "data.encoding"

SMALL_FILE_BYTES = 1_000_000_000
"""The largest file that is read whole: a vocabulary, a treebank or stimuli."""
EXPANSION_RATIO = 200
"""The highest ratio of unpacked to packed size. Real text reaches 3 to 10."""
EXPANSION_FREE_BYTES = 64_000_000
"""Up to this unpacked size any ratio is accepted."""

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


def read_decoded(
    path: str | Path, encoding: str | None = None, setting: str = ENCODING_SETTING
) -> str:
    """The text of a small file, with `\\n` for every line ending and no byte order mark.

    Messages name `setting` as the way to give the encoding.
    """
    file = File(Path(path).expanduser())
    with open_text(file, encoding, setting) as stream:
        if encoding is None:
            warn_of_guesses({file.path.name: stream.encoding}, setting)
        too_large = file.path.stat().st_size > SMALL_FILE_BYTES
        if too_large or len(text := stream.read(SMALL_FILE_BYTES + 1)) > SMALL_FILE_BYTES:
            raise DataError(f"{file} is over {SMALL_FILE_BYTES:,} bytes. Use a part of it.")
    return text.removeprefix("\ufeff")


@contextmanager
def open_text(
    file: File, encoding: str | None = None, setting: str = ENCODING_SETTING
) -> Iterator[TextIO]:
    """A stream of the file's text, in the given encoding or the one that chardet names."""
    stream: Any
    with open_bytes(file) as stream:
        if not encoding:
            stream = io.BufferedReader(stream, _DETECTION_BYTES)
            encoding = chardet.detect(stream.peek(), max_bytes=_DETECTION_BYTES)["encoding"]
        if not encoding:
            raise NotTextError(
                f"{file} holds binary data, not text. Save it as plain text or, if it is text, "
                f"name its encoding: {setting}=NAME"
            )
        try:
            text = io.TextIOWrapper(stream, encoding)
        except LookupError:
            raise DataError(
                f"{encoding!r} is not an encoding. Set {setting} to one such as utf-8 or cp1252."
            ) from None
        try:
            yield text
        except UnicodeError as error:
            fault = str(error)
            if isinstance(error, UnicodeDecodeError):
                near = error.object[max(0, error.start - 30) : error.end + 30]
                fault = f"{error.reason} in {near.decode(encoding, 'replace')!r}"
            raise DataError(
                f"{file} is not valid {encoding} ({fault}). If it is damaged or cut short, repair "
                f"it or copy it again. If it has another encoding, name that: {setting}=NAME"
            ) from None


def warn_of_guesses(encodings: Mapping[str, str], setting: str = ENCODING_SETTING) -> None:
    """Name the files whose detected encoding may be wrong, as any but ASCII or a UTF may be."""
    guesses = [
        f"{name} as {encoding}"
        for name, encoding in encodings.items()
        if not encoding.lower().startswith(("ascii", "utf"))
    ]
    if guesses:
        warn(
            f"Some text is not valid UTF-8, so its encoding was guessed: read {listed(guesses)}. "
            f"If that is wrong, name the encoding: {setting}=NAME. For UTF-8 with a damaged byte, "
            f"{setting}=utf-8 shows where to repair it."
        )


def listed(names: Iterable[str], limit: int = 5) -> str:
    """The first names and the number of the others, for a message."""
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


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
    """A stream that refuses a compressed file once it has unpacked to an implausible size."""

    def __init__(self, stream: IO[bytes], file: File) -> None:
        self._stream, self._file = stream, file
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
