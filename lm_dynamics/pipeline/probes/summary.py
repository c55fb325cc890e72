"""What summary.json holds under `probes`."""

from typing import Any, ClassVar, Self

from pydantic import Field

from lm_dynamics.core.summary import Record


class ProbeRecord(Record):
    """One probe's part. Its `key` is `probes.NAME`."""

    @classmethod
    def within(cls, summary: dict[str, Any]) -> Self | None:
        above, name = cls.key.split(".")
        return super().within({cls.key: (summary.get(above) or {}).get(name)})


class TaggerScores(Record):
    source: str = ""
    """Where its labels came from."""
    accuracy: float | None = None
    """On held-out words."""
    majority_baseline: float | None = None
    """The accuracy of always giving the commonest label."""
    per_word_baseline: float | None = None
    """That of giving each word its own commonest label."""
    labels: int | None = None
    """How many it tells apart."""
    training_words: int | None = None
    """The labelled words that it learned from."""
    test_words: int | None = None
    """Those that it was scored on."""
    unknown_rate: float | None = None
    """The share of the probe set's words that it has never seen."""
    svcca_directions: int | None = None
    """How many of its directions SVCCA keeps."""


class ProbeSummary(Record):
    key: ClassVar[str] = "probes"

    pos_source: str | None = None
    """`treebank NAME`, `HanTa (model-labelled)`, or null."""
    taggers: dict[str, TaggerScores] = Field(default_factory=dict)
    """By name."""
    skipped: dict[str, str] = Field(default_factory=dict)
    """By name of the probe or tagger: why, and how to enable it."""
    fingerprint: str | None = None
    """Of the probe set's text. Runs that share it were measured on the same words."""
    start: str | None = None
    """The model's start token as `load.start_token=` would name it, or null."""
    passages: int | None = None
    """Of the probe set."""
    words: int | None = None
    """Those of its words that are measured."""
    unknown_words: int | None = None
    """How many of these the model reads as unknown."""
    words_per_unit: float | None = None
    """For each unit of the widest layer."""
    recorded_steps: list[int] | None = None
    """In an analysis, the steps whose numbers were copied from the run."""
