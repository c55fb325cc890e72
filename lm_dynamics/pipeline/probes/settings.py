"""The settings under `probes`, and the steps at which a run is probed."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from lm_dynamics.core.errors import warn
from lm_dynamics.core.settings import Settings, Targets

BUILT_IN_TAGGERS = ("pos", "next_pos", "topic")


class LabelFile(Settings):
    """Token-level labels of the user's own."""

    section: ClassVar[str] = "probes.labels.NAME"

    path: str
    """A CoNLL-U file, or a file of two columns: word and label."""
    column: str = "upos"
    """Of a CoNLL-U file: a column (`xpos`, `deprel`) or a feature (`Number`, `Case`)."""


class SuiteSettings(Settings):
    """The settings that probes share. Each analysis adds those of its own probe."""

    section: ClassVar[str] = "probes"

    enabled: bool = True
    """Whether to probe. Snapshots are saved either way, so a run can be probed later."""
    steps: tuple[NonNegativeInt, ...] | None = None
    """The steps of probes and snapshots. By default about `snapshots`, most at the start."""
    snapshots: Annotated[int, Field(ge=2, le=10_000)] = 20
    """How many there are, unless `steps` names them. Half are evenly spaced through the run, and
    the others are log-spaced before the first of those."""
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
        return self


_UNREACHED = "probes.steps goes beyond the end of the run"


def probe_steps(max_steps: int, settings: SuiteSettings) -> list[int]:
    """By default step 0, log-spaced steps through the first tenth of the run, then every tenth.

    The early steps show what is learned first, and the late ones show what keeps changing.
    """
    if settings.steps is not None:
        warn_of_unreached(settings.steps, max_steps)
        return sorted({step for step in settings.steps if step <= max_steps})
    parts = settings.snapshots // 2
    early = np.geomspace(1, max(max_steps / parts, 1), num=settings.snapshots - parts)[:-1]
    even = np.linspace(0, max_steps, num=parts + 1)
    return sorted({min(round(float(step)), max_steps) for step in (*early, *even)})


def warn_of_unreached(steps: Iterable[int], last: int) -> None:
    if beyond := sorted({step for step in steps if step > last}):
        which = f"step {beyond[0]:,}" + (" or later" if len(beyond) > 1 else "")
        warn(
            f"{_UNREACHED}, which is step {last:,}, so there is no snapshot or probe at {which}. "
            "Train for longer, or name earlier steps."
        )


def forget_unreached(warnings: list[str]) -> None:
    """Drop the warnings of `warn_of_unreached`, because a resumed run may reach those steps."""
    warnings[:] = [each for each in warnings if not each.startswith(_UNREACHED)]
