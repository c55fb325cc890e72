"""Tables of reading times as corpora publish them, reduced to a row for each word."""

import re
from collections.abc import Sequence
from functools import reduce
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd

from lm_dynamics.analyses.reading.settings import ReadingColumns
from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.text.files import listed, read_decoded
from lm_dynamics.text.sheets import Sheet, plain_name

# In order of preference, without case or punctuation. Provo's `Word` lacks each text's first word,
# and its `IA_LABEL` does not. Of the eye-tracking measures, gaze duration comes first.
_USUAL = {
    "word": "ialabel word ia token",
    "time": "time rt readingtime meanrt meanitemrt gazeduration iafirstrundwelltime firstrundur "
    "rtfirstpass fprt iadwelltime dur fdur",
    "text": "textid text storyid story item trialid itemid passage article sentnr sentenceid",
    "position": "position zone iaid ianum wordnumber wordnum wnum wordpos wordposition wordindex",
    "participant": "participant participantid subject subjectid subid subj subjnr workerid",
    "frequency": "logfrequency logfreq zipf frequency freq",
}
_MISSING = {"", ".", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({}\d{{3}})+"
_MOST_AT_ODDS = 0.01  # of the rows: a few misprints, and not the conditions of an experiment


class Times(NamedTuple):
    words: pd.DataFrame
    """In reading order: text, position, word, time, and frequency if the table has one."""
    heading: str


def read_times(
    path: str, columns: ReadingColumns, encoding: str | None = None, group: str = ""
) -> Times:
    """Messages put `group`, such as `probes.`, before the names of settings."""
    text = read_decoded(path, encoding, f"{group or 'data.'}encoding")
    table = _Table(path, text, columns, f"{group}reading_columns")
    rows = pd.DataFrame({"text": table.texts(), "word": table.cells("word").str.normalize("NFC")})
    for role in filter(table.has, ("time", "frequency", "position")):
        rows[role] = table.numbers(role)
    rows = _placed(rows, table) if table.has("position") else _counted(rows, table)
    if (blank := rows["word"] == "").any():
        raise DataError(f"{table.place(blank)} has no word.\nFill it in, or delete the row.")
    words = _agreed(rows, table).groupby(["text", "position", "word"]).mean().reset_index()
    # Sorted, so that the folds do not depend on the order of the rows.
    ranks = {name: n for n, name in enumerate(sorted(words["text"].unique(), key=_natural))}
    words = words.iloc[np.argsort(words["text"].map(ranks), kind="stable")].reset_index(drop=True)
    if (gaps := words.groupby("text")["position"].diff() > 1).any():
        after = words[gaps].iloc[0]
        warn(
            f"The positions in {path} have gaps ({gaps.sum():,}), the first before "
            f"{after['position']} in text {after['text']}, so the model reads the texts without "
            "those words. Keep a row for every word, even if it has no time."
        )
    return Times(words, table.heading("time"))


class _Table:
    """The cells of the columns that have a role."""

    def __init__(self, path: str, text: str, columns: ReadingColumns, setting: str) -> None:
        self.path, self.setting, self._columns = path, setting, columns
        sheet = Sheet.find(path, text, lambda cells: len(cells) > 1 and self._find("word", cells))
        if sheet is None:
            raise DataError(
                f"{path} is not a table with a column {columns.word or 'word'!r}; it begins "
                f"{text.strip()[:200].splitlines()[:1]}.\nSave it as CSV or TSV, and name the "
                f"heading of its words: {setting}.word=NAME"
            )
        self._sheet, self._places = sheet, {role: self._chosen(role, sheet) for role in _USUAL}
        used = sorted({place for places in self._places.values() for place in places})
        pick = itemgetter(*used, used[0])  # which gives a tuple, even of one column
        cells = np.array([pick(row) for _, row in sheet.rows()], object)
        if not len(cells):
            raise DataError(f"{path} has headings and no rows.\nName a table of reading times.")
        self._cells = {place: pd.Series(cells[:, n], dtype=object) for n, place in enumerate(used)}

    def _named(self, role: str) -> Sequence[str]:
        names = getattr(self._columns, role) or ()
        return [names] if isinstance(names, str) else names

    def _find(self, role: str, headings: list[str], name: str = "") -> list[int]:
        """The columns with that name, or else with the first of the role's names that any has."""
        keys = list(map(_key, headings))
        for each in [name] if name else self._named(role) or _USUAL[role].split():
            exact = [n for n, heading in enumerate(headings) if heading == each]
            if places := exact or [n for n, key in enumerate(keys) if key == _key(each)]:
                return places
        return []

    def _chosen(self, role: str, sheet: Sheet) -> list[int]:
        is_needed, chosen = role in ("word", "time"), []
        for name in self._named(role) or [""]:
            places = self._find(role, sheet.headings, name)
            if len(places) > 1:
                raise DataError(
                    f"{self.path} has {len(places)} columns named {sheet.headings[places[0]]!r}.\n"
                    f"Give yours a heading of its own, and {self.setting}.{role}=NAME"
                )
            if not places and (is_needed or name not in ("", "none")):
                raise DataError(
                    f"{self.path} has no column named {name or role!r}; it has: "
                    f"{listed(sheet.headings, 60)}.\nName one of those: {self.setting}.{role}=NAME"
                )
            chosen += places
        return chosen

    def has(self, role: str) -> bool:
        return bool(self._places[role])

    def heading(self, role: str) -> str:
        return self._sheet.headings[self._places[role][0]]

    def cells(self, role: str) -> pd.Series:
        return reduce(lambda a, b: a + "/" + b, map(self._cells.__getitem__, self._places[role]))

    def place(self, is_faulty: pd.Series) -> str:
        """The first faulty row, as "Line 3 of FILE"."""
        return next(islice(self._sheet.rows(), is_faulty.index[is_faulty][0], None))[0]

    def texts(self) -> pd.Series | str:
        if not self.has("text"):
            if not self._columns.text:
                warn(
                    f"{self.path} is read as one text. If it has several: {self.setting}.text=NAME"
                )
            return "1"
        if (blank := (names := self.cells("text")).isin(["", "NA", "NaN"])).any():
            raise DataError(
                f"{self.place(blank)} names no text under {self.heading('text')!r}.\n"
                "Fill it in, or delete the row."
            )
        return names

    def numbers(self, role: str) -> pd.Series:
        """NaN for a missing value. A mark that may separate thousands is refused."""
        codes, distinct = pd.factorize(self.cells(role))
        written = pd.Series(distinct, dtype=object)
        commas = written[written.str.contains(",", regex=False)]
        if not commas.str.fullmatch(_GROUPED.format(",") + r"(\.\d*)?").all():
            written = written.str.replace(",", ".")
        values = pd.to_numeric(written.str.replace("\u2212", "-"), errors="coerce").to_numpy(float)
        is_faulty = ~np.isfinite(values) & ~written.str.lower().isin(_MISSING).to_numpy()
        is_grouped = written.str.fullmatch(_GROUPED.format(r"\.")).to_numpy(bool)
        others = values[~is_grouped & np.isfinite(values)]
        if (
            len(others)
            and not (others % 1).any()
            and (values[is_grouped] < others.max() / 10).all()
        ):
            is_faulty |= is_grouped  # as 1.450 is beside 980
        if role == "position":
            is_faulty |= (np.nan_to_num(values, posinf=0, neginf=0) % 1 != 0) | (
                abs(values) > 2**53
            )
        if is_faulty.any():
            place, cell = self.place(pd.Series(is_faulty[codes])), distinct[is_faulty.argmax()]
            raise DataError(
                f"{place} has {cell!r:.40} under {self.heading(role)!r}, which is not a plain "
                "number.\nWrite it as 1234"
                f"{'.5' * (role != 'position')}, leave it empty, or name another column: "
                f"{self.setting}.{role}=NAME"
            )
        return pd.Series(values[codes])


def _key(heading: str) -> str:
    return plain_name(heading).replace(" ", "")


def _natural(name: str) -> tuple[list[str], str]:
    """Text 2 comes before text 10."""
    return [part.zfill(20) for part in re.split(r"(\d+)", name)], name


def _placed(rows: pd.DataFrame, table: _Table) -> pd.DataFrame:
    """Eye trackers give a blink, or a look beside the text, a negative position."""
    if (is_off := ~(rows["position"] >= 0)).any():
        warn(
            f"{table.place(is_off)} has no position, so the model does not read its word. Such "
            f"rows are left out: {is_off.sum():,} in all."
        )
    return rows[~is_off].astype({"position": int})


def _counted(rows: pd.DataFrame, table: _Table) -> pd.DataFrame:
    """With positions from the order of each participant's rows."""
    reader = [table.cells("participant")] if table.has("participant") else []
    readings = rows.groupby([rows["text"], *reader])
    joined = readings["word"].agg(" ".join) + " "
    # If a text repeats itself, it occurs in `text * 2` before the second copy begins.
    repeats = any(
        2 < text[: (text * 2).find(text, 1)].count(" ") < text.count(" ") for text in joined
    )
    if repeats or (readings["word"].shift() == rows["word"]).mean() > 1 / 3:
        raise DataError(
            f"a text of {table.path} is there several times, and would predict itself.\nName the "
            f"column that tells them apart: {table.setting}.position=NAME or .participant=NAME"
        )
    return rows.assign(position=readings.cumcount())


def _agreed(rows: pd.DataFrame, table: _Table) -> pd.DataFrame:
    """The rows that have the commonest word of their position."""
    place = ["text", "position"]
    counts = rows.groupby([*place, "word"]).size().sort_values(ascending=False, kind="stable")
    usual = counts.index.to_frame(index=False).drop_duplicates(place)
    expected = rows[place].merge(usual, "left")["word"].set_axis(rows.index)
    if not (differs := rows["word"] != expected).any():
        return rows
    first = differs.index[differs][0]
    fault = (
        f"{table.place(differs)} has {rows['word'][first]!r:.40} where another row of its text has "
        f"{expected[first]!r:.40}"
    )
    if differs.mean() > _MOST_AT_ODDS:
        raise DataError(
            f"{fault}, and {differs.mean():.0%} of the rows differ in that way.\nName all the "
            f"columns that tell texts apart, as in '{table.setting}.text=[item,condition]', "
            f"and the one that numbers their words: {table.setting}.position=NAME"
        )
    warn(f"{fault}. The commonest is read, and such rows are left out: {differs.sum():,} in all.")
    return rows[~differs]
