"""Vocabularies as people keep them. Where a file can be read in several ways, each is offered, and
the model's size decides."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from lm_dynamics.checkpoints.containers import read_file, refuse_stand_in
from lm_dynamics.checkpoints.stored_vocabularies import find_stored
from lm_dynamics.errors import CheckpointError, DataError
from lm_dynamics.text.decoding import read_decoded
from lm_dynamics.text.vocabulary import EOS

USUAL_NAMES = ("vocab.txt", "vocab.json", "vocab.pkl", "vocab.pt", "itos.pkl")
SPLIT_NAMES = ("{}.txt", "wiki.{}.tokens", "ptb.{}.txt")
MAX_HEADER_LINES = 4
MAX_LINE = 1_000
_BLANK = " \t"
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04")
_NUMBER = r"[-+]?\d[\d.,]*(?:[eE][-+]?\d+)?"
# By separator: what a number looks like, and further columns of them. A token may hold a comma.
_SEPARATORS = {
    "\t": (_NUMBER, rf"(?:\t{_NUMBER})*"),
    ";": (_NUMBER, ""),
    ",": (r"\d[\d.]*", ""),
    " ": (_NUMBER, ""),
}
_COLUMNS = [
    re.compile(form)
    for gap, (number, more) in _SEPARATORS.items()
    for form in (
        rf' *"?(?P<number>\d+)"?{gap}(?P<token>[^\t]+){gap}"?{number}"?[ \t]*',  # id, token, count
        rf'(?P<token>[^\t]+){gap} *"?(?P<number>{number})"?{more}[ \t]*',
        rf' *"?(?P<number>{number})"?{gap}(?P<token>[^\t]+)\t*',
    )
]


def read_vocabularies(path: Path, encoding: str | None) -> Iterator[list[str]]:
    """The token lists that a file or a corpus folder may stand for, likeliest first."""
    if path.is_dir():
        yield from _from_folder(path, encoding)
        return
    if not path.is_file():
        raise CheckpointError(f"there is no vocabulary at {path}.\nCheck the path: vocab=PATH")
    with path.open("rb") as file:
        start = file.read(4)
    if _PICKLE_START.match(start) or path.suffix in (".pkl", ".pickle"):
        yield from find_stored(read_file(path))
        return
    if path.suffix not in (".gz", ".bz2", ".xz"):
        refuse_stand_in(path)
    try:
        text = read_decoded(path, encoding)
    except DataError as error:
        raise CheckpointError(str(error).replace("data.encoding", "load.vocab_encoding")) from error
    try:
        yield from find_stored(json.loads(text))
    except (ValueError, RecursionError) as error:
        if path.suffix == ".json":
            raise CheckpointError(f"{path} is not valid JSON ({error}).\nRepair it.") from error
        yield from _from_lines(text)


def _from_lines(text: str) -> Iterator[list[str]]:
    # Not `splitlines` or a bare `strip`: U+00A0, U+0085 and U+2028 are tokens in real vocabularies.
    lines = [line for line in text.split("\n") if line]
    rows = [line for line in lines if line.strip(_BLANK)]
    if len(rows) == 1:
        yield re.split(f"[{_BLANK}]+", rows[0].strip(_BLANK))
    elif table := _table(rows):
        yield from _from_table(table)
    elif rows:
        yield _unquoted([line.strip(_BLANK) or line[0] for line in lines])
        yield _unquoted([row.strip(_BLANK) for row in rows])  # a line of spaces was a blank one
        # Joining characters with newlines writes the newline itself as two empty lines.
        yield [token or "\n" for token in re.findall(r"([^\n]+)(?:\n|$)|\n\n", text)]
        yield text.rstrip("\n").split("\n")  # an empty token has an id too


def _table(rows: list[str]) -> list[re.Match[str]]:
    """The rows of tokens beside counts or ids, below any title and header. Empty for a list."""
    if any(len(row) > MAX_LINE for row in rows):
        return []
    rows = [row for row in rows if row.strip(",;")]  # a spreadsheet's empty rows
    for form in _COLUMNS:
        top = [bool(form.fullmatch(row)) for row in rows[:MAX_HEADER_LINES]]
        body = rows[[*top, True].index(True) :]
        if 2 * len(body) > len(rows) and all(map(form.fullmatch, body)):
            return list(filter(None, map(form.fullmatch, body)))
    return []


def _from_table(table: list[re.Match[str]]) -> Iterator[list[str]]:
    tokens = _unquoted([row["token"].strip(" ") or " " for row in table])
    numbers = [int(row["number"]) if row["number"].isdecimal() else -1 for row in table]
    ranks = sorted(numbers)
    # Counts can fall from n to 1 as well, so that one order is not taken for ids.
    from_one = ranks == list(range(1, len(ranks) + 1)) and numbers != ranks[::-1]
    if from_one or ranks == list(range(len(ranks))):
        tokens = [token for _, token in sorted(zip(numbers, tokens, strict=True))]
    yield tokens
    if from_one:
        yield ["<pad>", *tokens]


def _unquoted(tokens: list[str]) -> list[str]:
    """Undo a spreadsheet's quoting, which shows on the quotation mark, a separator or every row."""

    def is_quoted(token: str) -> bool:
        return len(token) > 2 and token[0] == token[-1] == '"'

    if '"' in tokens or not ({'""""', '","', '";"'} & set(tokens) or all(map(is_quoted, tokens))):
        return tokens
    return [token[1:-1].replace('""', '"') if is_quoted(token) else token for token in tokens]


def _from_folder(folder: Path, encoding: str | None) -> Iterator[list[str]]:
    files = [folder / name for name in USUAL_NAMES if (folder / name).is_file()]
    for file in files:
        yield from read_vocabularies(file, encoding)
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
        try:
            with split.open(encoding=encoding or "utf-8") as lines:
                for line in lines:
                    tokens.update(dict.fromkeys([*line.split(), EOS]))
        except (UnicodeError, LookupError) as error:
            raise CheckpointError(
                f"{split} cannot be decoded ({error}).\nName its encoding: load.vocab_encoding=NAME"
            ) from error
    return list(tokens)
