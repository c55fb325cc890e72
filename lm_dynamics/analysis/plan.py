"""The settings, resolved for one model. Every stage of an analysis is handed this."""

from dataclasses import dataclass, field
from zlib import crc32

import numpy as np

from lm_dynamics.analysis.settings import AnalysisSettings
from lm_dynamics.errors import SettingError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.store.stopwatch import Stopwatch

SHORT_BELOW = 3


@dataclass(frozen=True)
class Plan:
    settings: AnalysisSettings
    seed: int
    untrained_seed: int
    onset: int  # positions before the shared segment
    shared: int  # positions in it
    random_contexts: int
    long_from: int
    state: str
    layer: int
    notes: list[str] = field(default_factory=list)
    watch: Stopwatch = field(default_factory=Stopwatch)

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream for `purpose` alone, so that no stage's draws depend on which others ran."""
        return np.random.default_rng([self.seed % 2**64, crc32(purpose.encode())])

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)


def make_plan(model: LanguageModel, settings: AnalysisSettings, seed: int) -> Plan:
    """Fill in what depends on the model, and refuse what it cannot do before any work is done."""
    cells, words = model.network.cells, model.tokenizer.level == "word"
    plan = Plan(
        settings,
        seed,
        untrained_seed=seed + _own_seed(model),
        onset=settings.context_words if words else settings.context_characters,
        shared=settings.shared_words if words else settings.shared_characters,
        random_contexts=settings.random_contexts or (30 if words else 25),
        long_from=settings.long_from or (7 if words else 11),
        state=settings.state or cells[0].state_names[-1],
        layer=len(cells) - 1 if settings.layer is None else settings.layer,
    )
    _check(plan, model)
    return plan


def _own_seed(model: LanguageModel) -> int:
    """Differs between runs, so that the untrained controls of pooled runs are independent."""
    if model.origin.seed is not None:
        return model.origin.seed
    return crc32(next(model.network.cells[0].parameters()).detach().cpu().numpy().tobytes())


def _check(plan: Plan, model: LanguageModel) -> None:
    settings, cells = plan.settings, model.network.cells
    if plan.state not in cells[0].state_names:
        raise SettingError(
            f"analysis.state={plan.state} cannot be used: a {cells[0].kind} has no such state.\n"
            "Leave it out, or use analysis.state=hidden."
        )
    if plan.layer >= len(cells):
        raise SettingError(
            f"analysis.layer={plan.layer} cannot be used: the top layer is {len(cells) - 1}.\n"
            "Count layers from 0."
        )
    if (last := max(settings.ablate, default=0)) >= (width := cells[plan.layer].width):
        raise SettingError(
            f"analysis.ablate names unit {last}, but layer {plan.layer} has units 0 to "
            f"{width - 1}.\nCount units from 0 within a layer, and choose it with analysis.layer=."
        )
    if settings.condition == "stimuli" and settings.stimuli is None:
        raise SettingError(
            "analysis.condition=stimuli needs your pairs.\nName their file: analysis.stimuli=FILE"
        )
