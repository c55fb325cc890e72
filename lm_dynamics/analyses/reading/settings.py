"""The settings of reading times."""

from typing import Annotated, ClassVar

from lm_dynamics.core.settings import Settings, Several


class ReadingColumns(Settings):
    """Headings in the table of reading times. The usual ones are found without them."""

    section: ClassVar[str] = "reading_columns"

    word: str | None = None
    """The word as it was shown, with its punctuation."""
    time: str | None = None
    """The reading time."""
    text: Annotated[tuple[str, ...], Several] = ()
    """The column, or columns, whose value a text's rows share."""
    position: str | None = None
    """The word's number in its text. With `none`, words are read in the order of their rows."""
    participant: str | None = None
    """Who read it. Only a table with no position needs it."""
    frequency: str | None = None
    """The word's frequency, or its logarithm. With `none`, the table's is not used."""


class ReadingSettings(Settings):
    reading: str | None = None
    """Reading times to predict: a table with a row for each word, or each participant and word.
    The name `provo` downloads that corpus."""
    reading_columns: ReadingColumns = ReadingColumns()
    reading_language: str | None = None
    """Take word frequencies from `wordfreq` in this language, such as `de`. By default they come
    from the table, or else from the training text, or else from `wordfreq`'s English."""


class ReadingProbeSettings(ReadingSettings):
    section: ClassVar[str] = "probes"
