"""Reading vocabularies from text files, tables, JSON, pickles, checkpoints and corpora.

Where a file can be read in several ways, each is offered, and the size of the model decides.
"""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import nn

from lm_dynamics.checkpoints.files import read_file, refuse_placeholder
from lm_dynamics.checkpoints.foreign_rnn.inventory import fields_of
from lm_dynamics.checkpoints.pickles import Inert
from lm_dynamics.core.errors import CheckpointError, DataError
from lm_dynamics.text.files import File, open_text, read_decoded
from lm_dynamics.text.vocabulary import EOS

USUAL_NAMES = ("vocab.txt", "vocab.json", "vocab.pkl", "vocab.pt", "itos.pkl")
SPLIT_NAMES = ("{}.txt", "wiki.{}.tokens", "ptb.{}.txt")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04")
# A list or a map of strings, or Keras's JSON inside a JSON string. A bare `[` may be a token.
_JSON_START = re.compile(r'\s*(?:[\[{][\[{\s]*"(?:[^"\\\n]|\\.)*"\s*[,:]|"\{\\")')

MAX_PLACES = 5_000
MAX_RESERVED_IDS = 4  # a map may leave its first ids to padding and the like
_ID = re.compile(r"\d{1,9}")  # also as text, which the keys of JSON are
_PADDING = ("<pad>", "[pad]", "<padding>", "_pad", "pad_token", "")  # id 0 of a Keras word_index
_VOCABULARY_NAME = re.compile(r"vocab|dictionary|tokenizer|alphabet|chars|itos", re.IGNORECASE)

MAX_HEADER_LINES = 4
MAX_LINE = 1_000
FAIRSEQ_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
_FAIRSEQ_ROW = re.compile(r"(.+) (-?\d{1,18})( #fairseq:overwrite)?[ \t]*")
# A line of a table, or two if a quoted token holds the line break between them.
_ROW_TEXT = re.compile(r'(?:\d+[,;\t])?"[^"\n\d]*\n[^"\n]*"[,;\t].*|.+')
_WHOLE = re.compile(r"(\d{1,3}(?:[.,\xa0\u202f]\d{3})+|\d{1,18})(?:[.,]0+)?")
_BLANK = " \t"
_DIGITS = r"\d[\d.,\xa0\u202f]*(?:[eE][-+]?\d+)?"
_NUMBERS = {gap: rf'(?P<number>"{_DIGITS}"|{_DIGITS.replace(gap, "")})' for gap in "\t;, "}
# A token may hold the separator, and few programs quote it, so no CSV reader will do.
_ROWS = [
    (gap, re.compile(form))
    for gap, number in _NUMBERS.items()
    for form in (
        rf" *{number}{gap}(?P<token>[^\t]+){gap}\d+[ \t]*",  # id, token, count
        rf"(?P<token>[^\t]+){gap} *{number}[ \t]*",
        rf'(?P<token>"(?:[^"]|"")+"|[^\t]+?){gap}{number}(?:{gap}.*)?',  # and further columns
        rf" *{number}{gap}(?P<token>[^\t]+)\t*",
    )
]


@dataclass(frozen=True)
class TokenList:
    """Tokens in the order of their ids, and what else their file says."""

    tokens: list[str]
    unknown: str | None = None
    assumption: str = ""  # the warning to give if this list is the one used
    is_keras: bool = False  # Keras numbers every word that it saw, though a model may embed fewer
    limit: int | None = None  # Keras's `num_words`: ids from here on are never used
    filters: str | None = None  # the characters that Keras removed from the text

    def resized(self, size: int) -> "TokenList | None":
        """The list for a model that embeds `size` tokens, if its format lets the sizes differ."""
        spare = [f"<unused {i}>" for i in range(len(self.tokens), size)]
        if self.limit and size in (self.limit, self.limit + 1):
            return replace(self, tokens=[*self.tokens[:size], *spare])
        if self.is_keras and not self.limit and size < len(self.tokens):
            assumption = (
                f"the vocabulary has ids up to {len(self.tokens) - 1:,} and the model embeds "
                f"{size:,} tokens, so ids from {size:,} on were dropped, as with Keras's "
                "num_words. If the model was not trained so, pass its own vocabulary: vocab=PATH."
            )
            return replace(self, tokens=self.tokens[:size], assumption=assumption)
        return None


def read_vocabularies(path: Path, encoding: str | None) -> Iterator[TokenList]:
    """The token lists that a file or a corpus folder may stand for, likeliest first."""
    try:
        yield from (_from_folder if path.is_dir() else _from_file)(path, encoding)
    except DataError as error:
        raise CheckpointError(str(error)) from error


def _from_file(path: Path, encoding: str | None) -> Iterator[TokenList]:
    if not path.is_file():
        raise CheckpointError(f"there is no vocabulary at {path}.\nCheck the path: vocab=PATH")
    with path.open("rb") as file:
        start = file.read(4)
    if _PICKLE_START.match(start) or path.suffix in (".pkl", ".pickle"):
        yield from find_stored(read_file(path))
        return
    if path.suffix not in (".gz", ".bz2", ".xz"):
        refuse_placeholder(path)
    text = read_decoded(path, encoding, "load.vocab_encoding")
    if File(path).suffix != ".json" and not _JSON_START.match(text):
        yield from _read_lines(text, path)
        return
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}).\nRepair it.") from error
    yield from find_stored(content)


def _from_folder(folder: Path, encoding: str | None) -> Iterator[TokenList]:
    files = [folder / name for name in USUAL_NAMES if (folder / name).is_file()]
    for file in files:
        yield from _from_file(file, encoding)
    for name in SPLIT_NAMES:
        splits = [folder / name.format(split) for split in ("train", "valid", "test")]
        if splits[0].is_file():
            # As pytorch/examples and awd-lstm-lm number words: strictly UTF-8, split on spaces.
            tokens: dict[str, None] = {}
            for split in filter(Path.is_file, splits):
                with open_text(File(split), encoding or "utf-8", "load.vocab_encoding") as lines:
                    tokens |= {token: None for line in lines for token in (*line.split(), EOS)}
            yield TokenList(list(tokens))
            return
    if not files:
        raise CheckpointError(
            f"{folder} holds neither vocab.txt nor train.txt, valid.txt and test.txt.\n"
            "Pass the vocabulary file, or the folder of the corpus that the model was trained on."
        )


def find_stored(content: Any) -> Iterator[TokenList]:
    """Every list of tokens and every map between tokens and ids, the shallowest first."""
    queue = deque([("", content)])
    seen: set[int] = set()
    while queue and len(seen) < MAX_PLACES:
        name, value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if keras := _ker_as_tokens(value):
            yield keras
        elif isinstance(value, str):
            if len(set(value)) == len(value):  # an alphabet repeats no character, as a path would
                yield TokenList(list(value))
        elif tokens := _as_tokens(value):
            is_keras = isinstance(value, Mapping) and tokens[0].lower() in _PADDING
            yield TokenList(tokens, is_keras=is_keras)
        elif len(queue) < 10 * MAX_PLACES:
            queue.extend(child for child in _children(name, value) if _may_hold_one(*child))


def _as_tokens(value: Any) -> list[str] | None:
    """The tokens in order of their ids, if `value` is a list of them or a map either way round."""
    if isinstance(value, Mapping):
        if all(isinstance(number, int) for number in value.values()):
            value = _by_id(list(value.values()), list(value))
        elif all(isinstance(key, int | str) and _ID.fullmatch(str(key)) for key in value):
            value = _by_id([int(key) for key in value], list(value.values()))
    if not isinstance(value, list | tuple) or not all(isinstance(t, str | bytes) for t in value):
        return None
    return [t if isinstance(t, str) else t.decode("utf-8", "backslashreplace") for t in value]


def _ker_as_tokens(value: Any) -> TokenList | None:
    """The tokens of a Keras `Tokenizer`: the object, its `to_json()` or its `get_config()`."""
    if isinstance(value, str):
        value = _parsed(value)
        value = value.get("config") if isinstance(value, dict) else None
    fields = fields_of(value) or getattr(value, "__dict__", {})
    if not all(key in fields for key in ("word_index", "num_words", "filters")):
        return None
    index, limit, unknown = (fields.get(key) for key in ("word_index", "num_words", "oov_token"))
    tokens = _as_tokens(_parsed(index) if isinstance(index, str) else index) or []
    limit = limit if isinstance(limit, int) and limit > 0 else None
    used = [t if limit is None or i < limit else f"<unused {i}>" for i, t in enumerate(tokens)]
    filters = fields["filters"] if isinstance(fields["filters"], str) else ""
    unknown = unknown if unknown in used else None
    return TokenList(used, unknown, is_keras=True, limit=limit, filters=filters)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _are_consecutive(numbers: list[int]) -> bool:
    return all(b == a + 1 for a, b in pairwise(sorted(numbers)))


def _by_id(ids: list[int], tokens: list[Any]) -> list[Any] | None:
    """The tokens by id, or None if the numbers repeat or leave gaps, as counts do."""
    first = min(ids, default=0)
    if not 0 <= first <= MAX_RESERVED_IDS or not _are_consecutive(ids):
        return None
    by_id = dict(zip(ids, tokens, strict=True))
    return [by_id.get(i, f"<reserved {i}>" if i else "<pad>") for i in range(first + len(ids))]


def _children(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return [(name, item) for item in value[:20]]
    fields = fields_of(value) or getattr(value, "__dict__", {})
    children = [(key, item) for key, item in fields.items() if isinstance(key, str)][:500]
    return [*children, (name, value.items)] if isinstance(value, Inert) else children


def _may_hold_one(name: str, value: Any) -> bool:
    """A live object may refer to a whole training job, so its name must suggest a vocabulary."""
    if name.startswith("_flat_weights") or name in ("_all_weights", "_metadata"):
        return False
    if isinstance(value, Mapping | list | tuple | Inert | nn.Module):
        return True
    is_object = hasattr(value, "__dict__") and not isinstance(value, type)
    return (is_object or isinstance(value, str)) and bool(_VOCABULARY_NAME.search(name))


def _read_lines(text: str, path: Path) -> Iterator[TokenList]:
    """The token lists that this text may stand for, likeliest first."""
    # Not `splitlines` or a bare `strip`: U+00A0, U+0085 and U+2028 are tokens in real vocabularies.
    lines = [line for line in text.split("\n") if line]
    rows = [line for line in lines if line.strip(_BLANK)]
    if len(rows) == 1:
        yield TokenList(re.split(f"[{_BLANK}]+", rows[0].strip(_BLANK)))
    elif table := _table([row for row in _ROW_TEXT.findall(text) if row.strip(_BLANK)], path):
        yield from _from_table(table, path)
        yield from _as_fairseq(rows, path)
    elif rows:
        yield TokenList(_unquoted([line.strip(_BLANK) or line[0] for line in lines]))
        yield TokenList(_unquoted([row.strip(_BLANK) for row in rows]))  # less the lines of spaces
        # Joining characters with newlines writes the newline itself as two empty lines.
        yield TokenList([t or "\n" for t in re.findall(r"([^\n]+)(?:\n|$)|\n\n", text)])
        yield TokenList(text.rstrip("\n").split("\n"))  # an empty token has an id too


def _table(rows: list[str], path: Path) -> list[re.Match[str]]:
    """The rows of tokens beside counts or ids, below any title and header. Empty for a list."""
    rows = [row[:MAX_LINE] for row in rows if row.strip(",;")]  # less a spreadsheet's empty rows
    broken = [row for row in rows if "\t" in row.rstrip()]
    broken = broken if 2 * len(broken) > len(rows) else []
    for gap, form in _ROWS:
        matches = [form.fullmatch(row) for row in rows]
        table = [row for row in matches if row]
        # If the rows were cut at the wrong place, most tokens would be equal or hold the separator.
        tokens = {row["token"].strip() for row in table}
        if 2 * sum(gap not in token for token in tokens) <= len(rows):
            continue
        header = min(matches.index(table[0]), MAX_HEADER_LINES)
        broken = [rows[n] for n in range(header, len(rows)) if not matches[n]]
        if not broken:
            return table
    if broken:
        raise CheckpointError(
            f"{path} has a token and a number on most lines, but not on {broken[0]!r:.60}.\n"
            "Repair that line, or keep the column of tokens alone."
        )
    return []


def _from_table(table: list[re.Match[str]], path: Path) -> Iterator[TokenList]:
    tokens = _unquoted([row["token"].strip(" ") or " " for row in table])
    numbers = [_whole_number(row["number"].strip('"')) for row in table]
    ranks = sorted(numbers)
    first = ranks[0]
    # Numbers that fall from n to 1 may be counts, so they are not taken for ids.
    are_ids = _are_consecutive(numbers) and first >= 0 and (first == 0 or numbers != ranks[::-1])
    if are_ids and first <= MAX_RESERVED_IDS:
        yield TokenList([token for _, token in sorted(zip(numbers, tokens, strict=True))])
        if first:
            yield TokenList(_by_id(numbers, tokens) or [], is_keras=first == 1)
        return
    # Counts repeat, and the highest is far above the number of tokens.
    like_ids = len(set(numbers)) > 0.9 * len(numbers) > 0.8 * ranks[-1] and len(numbers) > 10
    if like_ids and numbers not in (ranks, ranks[::-1]):
        raise CheckpointError(
            f"{path} seems to give ids, but they repeat or leave gaps, so the tokens' order is "
            "unknown.\nRepair the ids, or list the tokens alone in the order of their ids."
        )
    yield TokenList(tokens)


def _whole_number(cell: str) -> int:
    """Read an id as spreadsheets write it (`1200`, `1200.0`, `1,200`). Anything else gives -1."""
    return int(re.sub(r"\D", "", match[1])) if (match := _WHOLE.fullmatch(cell)) else -1


def _as_fairseq(rows: list[str], path: Path) -> Iterator[TokenList]:
    """fairseq's `dict.txt` has `word count` rows, and leaves out the four tokens before them."""
    table = [match for row in rows if (match := _FAIRSEQ_ROW.fullmatch(row))]
    if len(table) < len(rows) or any(row[1] in FAIRSEQ_SPECIALS and not row[3] for row in table):
        return
    counts = [int(row[2]) for row in table]
    if _are_consecutive(counts) and counts != sorted(counts, reverse=True):
        return  # they are ids
    # A row that overwrites a special takes a new id, but fairseq goes on ending lines with id 2
    # and giving id 3 to unknown words.
    tokens = [
        f"<unused {i}>" if row[1] in FAIRSEQ_SPECIALS else row[1]
        for i, row in enumerate(table, len(FAIRSEQ_SPECIALS))
    ]
    is_marked = any(row[3] or row[1] == "madeupword0000" for row in table)
    assumption = (
        f"{path} is four tokens short, so it was read as fairseq's dict.txt, whose words follow "
        f"{' '.join(FAIRSEQ_SPECIALS)}. To settle that, list all the tokens in the file."
    )
    is_sure = is_marked or path.name.startswith("dict.")
    yield TokenList([*FAIRSEQ_SPECIALS, *tokens], assumption="" if is_sure else assumption)


def _unquoted(tokens: list[str]) -> list[str]:
    """Undo a spreadsheet's quoting, which shows on the quotation mark, a separator or every row."""
    quoted = {token for token in tokens if len(token) > 2 and token[0] == token[-1] == '"'}
    shows = quoted & {'""""', '","', '";"', '"\n"'} or quoted.issuperset(tokens)
    if '"' in tokens or not shows:
        return tokens
    return [token[1:-1].replace('""', '"') if token in quoted else token for token in tokens]
