"""The settings under `analysis.` that belong to no one analysis."""

import math
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from lm_dynamics.core.settings import Settings, Several, Targets

FEWEST_TRIALS = 10
HELD_OUT = "held_out"
Condition = Literal["conjunction", "position", "sentence", "shuffled"]
TrialCount = Annotated[int, Field(ge=FEWEST_TRIALS)]
SharedLength = Annotated[int, Field(ge=4)]  # the fit has four parameters


class PipelineSettings(Settings):
    """What all analyses share: which run, the trials, and the site and layer that are studied."""

    section: ClassVar[str] = "analysis"

    enabled: bool = True
    """false skips timescales and connectivity, but not probes, comparisons, `ablate` or
    `stages`."""
    function: Literal["all"] | Annotated[tuple[str, ...], Several] | None = None
    """Which of the analyses of what units do are run, by name, or `all`. null means the usual
    ones, or with `enabled=false` none."""
    probe: bool = False
    """Whether a single checkpoint is probed, as the snapshots of a series are."""
    require_map: bool | None = None
    """If there are too few trials for a timescale map, true stops with an error, and false goes on
    without the map. null goes on with a warning, unless you chose the analyses or the conditions,
    or the text is too short for word-swap windows as well."""
    stages: Targets = ()
    """Stages of your own: each a `_target_` (`module.Class` or `file.py:Class`) with its keyword
    arguments, or just the target."""
    condition: Literal["conjunction", "position", "sentence", "stimuli"] = "conjunction"
    """The main condition, which units.csv holds and every other is compared with."""
    conditions: Annotated[tuple[Condition, ...], Several] = ()
    """Further conditions to run, such as [position,shuffled]."""
    stimuli: str | None = None
    """Your own context and shared pairs (TSV, CSV or JSON Lines), as the condition `stimuli`."""
    compare_text: str | None = None
    """A second text, on which the conditions are run again; `held_out` names the run's own."""

    trials: TrialCount | None = 100
    """How many sentences to take; null takes all that qualify."""
    compare_trials: TrialCount | None = None
    """How many to take from the second text; null means as many as `trials`."""
    random_contexts: PositiveInt | None = None
    """Random contexts per trial; null means 30 for a word model and 25 for a character model."""
    conjunction: Annotated[str, Field(pattern=r"\S")] = "and"
    """A sentence is split at the first comma that this word follows."""
    split_after: PositiveInt = 15
    """The `position` condition splits a sentence after this many words."""
    context_words: PositiveInt = 10
    """The shortest context, in words. A word model's window starts this far before the onset, and a
    subword model's as many tokens before it."""
    shared_words: SharedLength = 25
    """The shortest shared segment, in words. A word or subword model reads this many tokens
    of it."""
    context_characters: PositiveInt = 33
    """As `context_words`, for a character model, whose trials must meet both."""
    shared_characters: SharedLength = 80
    """As `shared_words`, for a character model, whose trials must meet both."""
    known_words_only: bool = False
    """Leave out sentences with an unknown word. Otherwise those with the fewest come first."""
    max_perplexity: PositiveFloat | None = None
    """Leave out sentences at or over this perplexity, which makes trials depend on the weights."""

    warmup: NonNegativeInt = 100
    """Tokens of the text that lead to the state that every run starts from. With 0, a recurrent
    model starts from zeros, and a subword model from its start token."""
    site: str | None = None
    """What to map in each layer: `hidden` or `cell` in a recurrent model, `block` or `mlp` in a
    transformer. null means `block`, an LSTM's `cell`, and the last state of any other cell."""
    normalisation_tokens: Annotated[int, Field(ge=100)] = 20_000
    """Tokens of the text that give each unit's mean, deviation and mean gate."""

    window_passages: Annotated[int, Field(ge=16)] = 256
    """The most passages in which a token is swapped, to measure windows."""
    window_before: PositiveInt = 64
    """Tokens that are read before the swap."""
    window_after: Annotated[int, Field(ge=6)] = 32
    """Tokens that are read after it: the longest distance of a window."""

    layer: NonNegativeInt | None = None
    """The layer whose roles are found and ablated, from 0; null means the top one."""

    ablate_to: Literal["zero", "mean"] | None = None
    """What ablated units are held at: 0, or their mean over the text. null means 0 in a recurrent
    model, and the mean in any other."""

    @property
    def needs_map(self) -> bool:
        if self.require_map is not None:
            return self.require_map
        is_usual = (self.condition, self.conjunction) == ("conjunction", "and")
        further = self.conditions or self.stimuli or self.compare_text
        return not is_usual or bool(further) or isinstance(self.function, tuple)

    @field_validator("trials", "compare_trials", "max_perplexity", mode="before")
    @classmethod
    def _infinity_is_no_limit(cls, value: object) -> object:
        return None if value == math.inf else value
