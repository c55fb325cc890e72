"""The settings, resolved for one model. All stages and snapshots share one plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from zlib import crc32

import numpy as np

from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.settings import Group, Settings
from lm_dynamics.core.summary import Stopwatch
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import checksum_of_weights
from lm_dynamics.models.units import HEAD
from lm_dynamics.pipeline.settings import PipelineSettings


@dataclass(frozen=True)
class Plan:
    settings: PipelineSettings
    seed: int
    onset: int  # positions before the shared segment
    shared: int  # positions in it
    random_contexts: int
    by_character: bool
    state: str
    layer: int
    warmup: int  # tokens, without the model's start token
    longest_row: int | None = None  # the most tokens that the model can read after the warm-up
    groups: Sequence[Settings] = ()
    """The other groups of settings."""
    notes: list[str] = field(default_factory=list)
    watch: Stopwatch = field(default_factory=Stopwatch)
    expect: Callable[[str, object], None] = lambda _name, _input: None
    """Is told of each input as it is read, and stops a resumed analysis if one has changed."""

    def settings_of(self, part: type[Group]) -> Group:
        """One analysis's part of the settings."""
        groups = (self.settings, *self.groups)
        return next((group for group in groups if isinstance(group, part)), None) or part()

    def asks_for(self, name: str, is_usual: bool = True) -> bool:
        """Whether this analysis of what units do is to run."""
        if (function := self.settings.function) is None:
            return is_usual and self.settings.enabled
        return function == "all" or name in function

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream for `purpose` alone, so that no stage's draws depend on which others ran."""
        return np.random.default_rng([self.seed % 2**64, crc32(purpose.encode())])

    def untrained_seed(self, model: LanguageModel) -> int:
        """It differs between runs, so that the controls of pooled runs are independent."""
        seed = model.origin.seed
        return self.seed + (checksum_of_weights(model.network) if seed is None else seed)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)


def make_plan(model: LanguageModel, settings: PipelineSettings, seed: int) -> Plan:
    """Fill in what depends on the model, and refuse what it cannot do before any work is done."""
    network, by_character = model.network, model.codec.by_character
    state = settings.site or network.state_names[-1]
    if not (layers := [s.layer for s in network.sites if s.name == state in network.state_names]):
        lack = f"no heads were found in this {network.kind}"
        lack = lack if state == HEAD else f"a {network.kind} has no such state"
        raise SettingError(
            f"analysis.site={state} cannot be used: {lack}.\n"
            f"Leave it out, or choose from: {', '.join(network.state_names)}."
        )
    plan = Plan(
        settings,
        seed,
        onset=settings.context_characters if by_character else settings.context_words,
        shared=settings.shared_characters if by_character else settings.shared_words,
        random_contexts=settings.random_contexts or (25 if by_character else 30),
        by_character=by_character,
        state=state,
        layer=max(layers) if settings.layer is None else settings.layer,
        warmup=settings.warmup,
    )
    if plan.layer >= len(network.widths):
        raise SettingError(
            f"analysis.layer={plan.layer} cannot be used: the top layer is "
            f"{len(network.widths) - 1}.\nCount layers from 0."
        )
    if plan.layer not in layers:
        raise SettingError(
            f"analysis.layer={plan.layer} cannot be used: that layer has no heads.\n"
            f"Choose from: {', '.join(map(str, layers))}."
        )
    if settings.condition == "stimuli" and settings.stimuli is None:
        raise SettingError(
            "analysis.condition=stimuli needs your pairs.\nName their file: analysis.stimuli=FILE"
        )
    if (limit := network.max_context) is None:
        return plan
    room = limit - len(model.codec.start)
    if settings.enabled and settings.needs_map and plan.onset + plan.shared > room:
        raise SettingError(
            f"this model reads at most {limit} tokens at once, which is too few for a window of "
            f"{plan.onset} + {plan.shared}.\nLower analysis.context_words or analysis.shared_words."
        )
    # The warm-up gets at most half of the room that a trial with a long context leaves.
    warmup = min(plan.warmup, max(0, room - plan.shared - 3 * plan.onset) // 2)
    if warmup < plan.warmup:
        plan.note(
            f"The model reads at most {limit:,} tokens at once, so the warm-up has {warmup:,} "
            f"tokens instead of {plan.warmup:,}."
        )
    return replace(plan, warmup=warmup, longest_row=room - warmup)
