"""Vocabularies as people keep them. Where a file can be read in several ways, each is offered, and
the model's size decides."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from lm_dynamics.checkpoints.containers import read_file, refuse_stand_in
from lm_dynamics.checkpoints.stored_vocabularies import find_stored
from lm_dynamics.checkpoints.vocabulary_lines import read_lines
from lm_dynamics.errors import CheckpointError, DataError
from lm_dynamics.text.formats.files import File, open_text, read_decoded
from lm_dynamics.text.vocabulary import EOS

USUAL_NAMES = ("vocab.txt", "vocab.json", "vocab.pkl", "vocab.pt", "itos.pkl")
SPLIT_NAMES = ("{}.txt", "wiki.{}.tokens", "ptb.{}.txt")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04")


def read_vocabularies(path: Path, encoding: str | None) -> Iterator[list[str]]:
    """The token lists that a file or a corpus folder may stand for, likeliest first."""
    try:
        yield from (_from_folder if path.is_dir() else _from_file)(path, encoding)
    except DataError as error:
        raise CheckpointError(str(error).replace("data.encoding", "load.vocab_encoding")) from error


def _from_file(path: Path, encoding: str | None) -> Iterator[list[str]]:
    if not path.is_file():
        raise CheckpointError(f"there is no vocabulary at {path}.\nCheck the path: vocab=PATH")
    with path.open("rb") as file:
        start = file.read(4)
    if _PICKLE_START.match(start) or path.suffix in (".pkl", ".pickle"):
        yield from find_stored(read_file(path))
        return
    if path.suffix not in (".gz", ".bz2", ".xz"):
        refuse_stand_in(path)
    text = read_decoded(path, encoding, "load.vocab_encoding")
    try:
        yield from find_stored(json.loads(text))
    except (ValueError, RecursionError) as error:
        if path.suffix == ".json":
            raise CheckpointError(f"{path} is not valid JSON ({error}).\nRepair it.") from error
        yield from read_lines(text, path)


def _from_folder(folder: Path, encoding: str | None) -> Iterator[list[str]]:
    files = [folder / name for name in USUAL_NAMES if (folder / name).is_file()]
    for file in files:
        yield from _from_file(file, encoding)
    for name in SPLIT_NAMES:
        splits = [folder / name.format(split) for split in ("train", "valid", "test")]
        if splits[0].is_file():
            yield _first_appearances([split for split in splits if split.is_file()], encoding)
            return
    if not files:
        raise CheckpointError(
            f"{folder} holds neither vocab.txt nor train.txt, valid.txt and test.txt.\n"
            "Pass the vocabulary file, or the folder of the corpus that the model was trained on."
        )


def _first_appearances(splits: list[Path], encoding: str | None) -> list[str]:
    """As pytorch/examples and awd-lstm-lm number their words: strictly UTF-8, split on spaces."""
    tokens: dict[str, None] = {}
    for split in splits:
        with open_text(File(split), encoding or "utf-8") as lines:
            for line in lines:
                tokens.update(dict.fromkeys([*line.split(), EOS]))
    return list(tokens)
