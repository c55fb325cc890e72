"""The tables on reading times."""

from typing import ClassVar

from lm_dynamics.core.columns import STEP, TOKENS, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record
from lm_dynamics.pipeline.probes.summary import ProbeRecord

READING_GAIN = "reading_gain"
FOLDS, SPILLOVER = 10, 3

READING = Table(
    "reading.csv",
    "How well each snapshot's surprisal predicts reading times.",
    [
        STEP,
        TOKENS,
        Column("words", int, "how many words were fitted; the same ones at every step"),
        Column(
            "gain",
            float,
            "the held-out log-likelihood, in nats a word, that the surprisals of a word and the three before it add to their lengths, frequencies and numbers of tokens",
        ),
        *interval("gain", "ci_"),
        Column("control", float, "the gain if the model reads each text's words in a random order"),
        *interval("gain - control", "lead_"),
        Column(
            "gain_without_tokens",
            float,
            "the gain over lengths and frequencies alone, as most papers give it; an untrained model can have some",
        ),
        Column("slope", float, "the time that a bit of the word's own surprisal adds"),
        Column("spillover", float, "the sum of the slopes of the three words before it"),
        Column("perplexity", float, "for each word, over those that were fitted"),
    ],
)
READING_WORDS = Table(
    "reading_words.csv",
    "Each snapshot's surprisal at each word of the reading times, for a regression of your own.",
    [
        STEP,
        Column("text", str, "as your table names it; several columns are joined by `/`"),
        Column("position", int, "as your table has it, or else counted from 0"),
        Column("word", str, "as it was shown"),
        Column("surprisal", float, "in bits, with the word's boundary; empty for an unknown word"),
        Column("tokens", int, "how many tokens the word has"),
        Column("length", int, "how many characters it has"),
        Column("frequency", float, "the logarithm that the baseline used"),
        Column("time", float, "the mean of the word's reading times"),
        Column("fitted", bool, "whether the word is one of those that reading.csv rests on"),
    ],
)
TABLES = [READING, READING_WORDS]


class ReadingSummary(Record):
    key: ClassVar[str] = "reading"

    time: str
    """The heading of the reading times."""
    frequencies: str
    """Where the word frequencies came from."""
    texts: int
    """How many texts the fitted words are from."""
    words: int
    """How many words the table has."""
    unknown_words: int
    """How many of those the vocabulary lacks."""
    digest: str
    """Of the words, their times and their frequencies."""


class ProbedReading(ProbeRecord, ReadingSummary):
    key: ClassVar[str] = "probes.reading"
