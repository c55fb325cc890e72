"""What an analysis measures, and how much of it. The presets are in conf/analysis."""

import math
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from lm_dynamics.analysis.features.settings import FeatureSettings
from lm_dynamics.analysis.pairs.settings import PairSettings
from lm_dynamics.settings import Settings, Targets

FEWEST_TRIALS = 10
HELD_OUT = "held_out"
TrialCount = Annotated[int, Field(ge=FEWEST_TRIALS)]
SharedLength = Annotated[int, Field(ge=4)]  # the fit has four parameters


class _MapSettings(Settings):
    """Which stages run, and the analyses of Chien, Zhang & Honey."""

    enabled: bool = True
    """false skips timescales and connectivity, but not probes, comparisons, `ablate` or
    `stages`."""
    function: tuple[Literal["pairs", "effects", "features", "context"], ...] | None = None
    """Which of the stages on what units do are run. null means all but `effects`, or with
    `enabled=false` none. `pairs=` always adds `pairs`."""
    require_map: bool = True
    """If the text has too few trials for a timescale map, true stops with an error, and false goes
    on without the map."""
    stages: Targets = ()
    """Stages of your own: each a `_target_` (`module.Class` or `file.py:Class`) with its keyword
    arguments, or just the target."""
    condition: Literal["conjunction", "position", "sentence", "stimuli"] = "conjunction"
    """The main condition, which units.csv holds and every other is compared with."""
    conditions: tuple[Literal["conjunction", "position", "sentence", "shuffled"], ...] = ()
    """Further conditions to run, such as [position,shuffled]."""
    stimuli: str | None = None
    """Your own context and shared pairs (TSV, CSV or JSON Lines), as the condition `stimuli`."""
    compare_text: str | None = None
    """A second text, on which the conditions are run again; `held_out` names the run's own."""
    untrained: bool = True
    """Also map an untrained model of the same shape, as a null."""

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
    resamples: Annotated[int, Field(ge=0, le=10**6)] = 200
    """Refits behind each unit's interval; 0 gives no intervals and no reliability."""
    long_from: Annotated[int, Field(ge=3)] | None = None
    """The shortest timescale that counts as long; null means 7 words or 11 characters."""
    count_slower_than_window: bool = True
    """Count an excluded unit that is slower than the window as long, and as the slowest."""
    find_counters: bool = True
    """Check long units on contexts of equal length. Those that fail are counters, and not long."""

    connectivity: bool = True
    """Find strong projections, controllers and integrators, and draw the MDS map."""
    layer: NonNegativeInt | None = None
    """The layer whose roles are found and ablated, from 0; null means the top one."""
    z: Annotated[float, Field(gt=0, le=10**12)] | None = None
    """A projection is strong beyond this z; null takes the highest of 5, 4 and 3 that gives one
    for every four units."""
    join_gates: bool = False
    """z-score a unit's weights to all gates together, instead of each gate on its own."""

    passages: NonNegativeInt = 100
    """Passages on which groups of units are ablated; 0 skips ablation."""
    passage_tokens: Annotated[int, Field(ge=10)] = 1000
    """The length of each passage."""
    ablation_text: str | None = None
    """The text of the passages, or `held_out`; null means the text that is mapped."""
    ablate: tuple[NonNegativeInt, ...] = ()
    """Units of `layer` to ablate together as the group `named`, such as [3,17]."""
    ablate_to: Literal["zero", "mean"] | None = None
    """What ablated units are held at: 0, or their mean over the text. null means 0 in a recurrent
    model, and the mean in any other."""
    scored_share: Annotated[float, Field(gt=0, le=1)] = 0.05
    """Ablation scores every final token, and this share of the others, but 20 of a passage at
    least. The `named` group is scored on every token."""
    random_groups: Annotated[int, Field(ge=0, le=10**5)] = 99
    """Fixed random groups of the same size to rank a group among. To pass, it needs 99."""
    matched_groups: Annotated[int, Field(ge=0, le=10**5)] = 20
    """Fixed groups, matched on weight norm, to rank a group among. If 20 or more leave the verdict
    open, further ones are read, up to 99."""
    ranking_tokens: Annotated[int, Field(ge=100)] | None = 4000
    """Groups are ranked on a tenth of the passages, which are cut to this many tokens in all; null
    leaves them whole."""

    @field_validator("function", mode="before")
    @classmethod
    def _one_stage_is_a_list_of_one(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @field_validator("trials", "compare_trials", "max_perplexity", mode="before")
    @classmethod
    def _infinity_is_no_limit(cls, value: object) -> object:
        return None if value == math.inf else value

    @field_validator("conditions", "ablate", mode="before")
    @classmethod
    def _one_is_a_list_of_one(cls, value: object) -> object:
        if value is None:
            return ()
        return (value,) if isinstance(value, str | int) else value


class AnalysisSettings(FeatureSettings, PairSettings, _MapSettings):
    """What an analysis measures, and how much of it."""

    section: ClassVar[str] = "analysis"
