"""Vocabularies of one token a line, alone or beside counts or ids."""

import re
from collections.abc import Iterator
from pathlib import Path

from lm_dynamics.checkpoints.reading import Reading
from lm_dynamics.checkpoints.stored_vocabularies import MAX_RESERVED_IDS, as_tokens
from lm_dynamics.errors import CheckpointError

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


def read_lines(text: str, path: Path) -> Iterator[list[str]]:
    """The token lists that this text may stand for, likeliest first."""
    # Not `splitlines` or a bare `strip`: U+00A0, U+0085 and U+2028 are tokens in real vocabularies.
    lines = [line for line in text.split("\n") if line]
    rows = [line for line in lines if line.strip(_BLANK)]
    if len(rows) == 1:
        yield re.split(f"[{_BLANK}]+", rows[0].strip(_BLANK))
    elif table := _table([row for row in _ROW_TEXT.findall(text) if row.strip(_BLANK)], path):
        yield from _from_table(table, path)
        yield from _as_fairseq(rows, path)
    elif rows:
        yield _unquoted([line.strip(_BLANK) or line[0] for line in lines])
        yield _unquoted([row.strip(_BLANK) for row in rows])  # a line of spaces was a blank one
        # Joining characters with newlines writes the newline itself as two empty lines.
        yield [token or "\n" for token in re.findall(r"([^\n]+)(?:\n|$)|\n\n", text)]
        yield text.rstrip("\n").split("\n")  # an empty token has an id too


def _table(rows: list[str], path: Path) -> list[re.Match[str]]:
    """The rows of tokens beside counts or ids, below any title and header. Empty for a list."""
    rows = [row[:MAX_LINE] for row in rows if row.strip(",;")]  # less a spreadsheet's empty rows
    broken = [row for row in rows if "\t" in row.rstrip()]
    broken = broken if 2 * len(broken) > len(rows) else []
    for gap, form in _ROWS:
        matches = [form.fullmatch(row) for row in rows]
        table = [row for row in matches if row]
        # Cut at the wrong place, most "tokens" would be alike, or hold the separator.
        tokens = {row["token"].strip() for row in table}
        if 2 * sum(gap not in token for token in tokens) <= len(rows):
            continue
        header = min(matches.index(table[0]), MAX_HEADER_LINES)
        broken = [
            row for row, match in zip(rows[header:], matches[header:], strict=True) if not match
        ]
        if not broken:
            return table
    if broken:
        raise CheckpointError(
            f"{path} has a token and a number on most lines, but not on {broken[0]!r:.60}.\n"
            "Repair that line, or keep the column of tokens alone."
        )
    return []


def _from_table(table: list[re.Match[str]], path: Path) -> Iterator[list[str]]:
    tokens = _unquoted([row["token"].strip(" ") or " " for row in table])
    numbers = [_whole_number(row["number"].strip('"')) for row in table]
    ranks = sorted(numbers)
    first, are_consecutive = ranks[0], ranks == list(range(ranks[0], ranks[0] + len(ranks)))
    # Counts can fall from n to 1 as well, so that one order is not taken for ids.
    are_ids = are_consecutive and first >= 0 and (first == 0 or numbers != ranks[::-1])
    if are_ids and first <= MAX_RESERVED_IDS:
        yield [token for _, token in sorted(zip(numbers, tokens, strict=True))]
        if first:
            yield Reading(
                as_tokens(dict(zip(numbers, tokens, strict=True))) or [], ranked=first == 1
            )
        return
    # Counts repeat, and the highest is far above the number of tokens.
    like_ids = len(set(numbers)) > 0.9 * len(numbers) > 0.8 * ranks[-1] and len(numbers) > 10
    if like_ids and numbers not in (ranks, ranks[::-1]):
        raise CheckpointError(
            f"{path} seems to give ids, but they repeat or leave gaps, so the tokens' order is "
            "unknown.\nRepair the ids, or list the tokens alone in the order of their ids."
        )
    yield tokens


def _whole_number(cell: str) -> int:
    """Of `1200`, `1200.0` or `1,200`, as pandas and spreadsheets write ids. -1 for any other."""
    return int(re.sub(r"\D", "", match[1])) if (match := _WHOLE.fullmatch(cell)) else -1


def _as_fairseq(rows: list[str], path: Path) -> Iterator[list[str]]:
    """fairseq's `dict.txt` has `word count` rows, and leaves out the four tokens before them."""
    table = [match for row in rows if (match := _FAIRSEQ_ROW.fullmatch(row))]
    if len(table) < len(rows) or any(row[1] in FAIRSEQ_SPECIALS and not row[3] for row in table):
        return
    counts = [int(row[2]) for row in table]
    ranks = sorted(counts)
    if ranks == list(range(ranks[0], ranks[0] + len(ranks))) and counts != ranks[::-1]:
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
    yield Reading([*FAIRSEQ_SPECIALS, *tokens], assumption="" if is_sure else assumption)


def _unquoted(tokens: list[str]) -> list[str]:
    """Undo a spreadsheet's quoting, which shows on the quotation mark, a separator or every row."""

    def is_quoted(token: str) -> bool:
        return len(token) > 2 and token[0] == token[-1] == '"'

    if '"' in tokens or not (
        {'""""', '","', '";"', '"\n"'} & set(tokens) or all(map(is_quoted, tokens))
    ):
        return tokens
    return [token[1:-1].replace('""', '"') if is_quoted(token) else token for token in tokens]
