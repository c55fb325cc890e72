"""The settings under `probes`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from lm_dynamics.settings import Settings, Targets

BUILT_IN_TAGGERS = ("pos", "next_pos", "topic")


class LabelFile(Settings):
    """Token-level labels of the user's own."""

    section: ClassVar[str] = "probes.labels.NAME"

    path: str
    """A CoNLL-U file, or a file of two columns: word and label."""
    column: str = "upos"
    """Of a CoNLL-U file: a column (`xpos`, `deprel`) or a feature (`Number`, `Case`)."""


class ProbeSettings(Settings):
    """What is measured during training, when, and on how much text."""

    section: ClassVar[str] = "probes"

    enabled: bool = True
    """Whether to probe. Snapshots are saved either way, so a run can be probed later."""
    steps: tuple[NonNegativeInt, ...] | None = None
    """The steps of probes and snapshots. By default about 20, most densely at the start."""
    treebank: str | None = None
    """A CoNLL-U file, in any language, to train the POS taggers. Without one, HanTa labels
    English text."""
    taggers: tuple[Literal["pos", "next_pos", "topic"], ...] = ("pos", "next_pos", "topic")
    """The built-in taggers to compare with. `pos` also sorts words into open and closed classes."""
    labels: dict[str, LabelFile] = Field(default_factory=dict)
    """Further taggers, by name: `{ner: ner.tsv}` or `{case: {path: de.conllu, column: Case}}`."""
    encoding: str | None = None
    """The encoding of the treebank and label files, if it is detected wrongly."""
    shuffled: bool = False
    """Add the `shuffled` control, which trains a second tagger of each kind on permuted labels."""
    custom: Targets = ()
    """Probes of your own: each a `_target_` (`module.name` or `file.py:name`) with its keyword
    arguments, or just the target."""
    passage_words: PositiveInt = 128
    """The length of a passage, in words. Each is read from a zero state."""
    warmup: PositiveInt = 16
    """The words at the start of each passage that are read but not measured."""
    words: PositiveInt | None = None
    """The size of the probe set. By default 100 words for each unit of the widest layer, and at
    least 20,000."""
    variance: Annotated[float, Field(gt=0, le=1)] = 0.99
    """The share of each view's variance that SVCCA keeps."""
    rank: PositiveInt = 32
    """The directions of each view that fixed-rank CCA keeps."""
    concentration_tokens: PositiveInt = 100_000
    """The most held-out tokens read to find the words whose concentration is measured."""
    types: PositiveInt = 1500
    """The most word types whose concentration is measured."""
    min_occurrences: PositiveInt = 5
    """A type seen less often in that text is not measured."""
    max_occurrences: PositiveInt = 8
    """The most occurrences of a type that are measured."""
    topics: Annotated[int, Field(ge=2)] = 100
    """The topic tagger tells apart this many of the longest documents (or topics)."""
    tagger_width: Annotated[int, Field(gt=0, le=10_000)] = 64
    """The size of a tagger's embeddings and hidden layer."""
    tagger_steps: PositiveInt = 600
    """The most steps that a tagger trains for, 16 passages a step."""

    @field_validator("labels", mode="before")
    @classmethod
    def _a_path_alone_names_a_label_file(cls, labels: Any) -> Any:
        if not isinstance(labels, dict):
            return labels
        return {k: {"path": v} if isinstance(v, str) else v for k, v in labels.items()}

    @field_validator("labels")
    @classmethod
    def _label_names_are_free(cls, labels: dict[str, LabelFile]) -> dict[str, LabelFile]:
        for name in labels:
            if not name.isidentifier() or name.lower() in BUILT_IN_TAGGERS:
                raise ValueError(
                    f"{name!r} cannot name a tagger: use letters, digits and underscores, "
                    f"and none of {', '.join(BUILT_IN_TAGGERS)}"
                )
        return labels

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.warmup >= self.passage_words:
            raise ValueError("probes.warmup must be less than probes.passage_words")
        if self.min_occurrences > self.max_occurrences:
            raise ValueError("probes.min_occurrences must not exceed probes.max_occurrences")
        return self
