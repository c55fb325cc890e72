"""All the probes of a run. They are prepared once, so every step is measured in the same way."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from lm_dynamics.core.errors import CheckpointError, SettingError
from lm_dynamics.core.metrics import TRAINING_METRICS, Row
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.analysis import Analysis, LiveProbe, imported
from lm_dynamics.pipeline.probes.interface import CustomProbe, Probe, checked_rows
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.pipeline.probes.shared import Probing
from lm_dynamics.pipeline.probes.tagger_tasks import MORE_TEXT, TaggerStore
from lm_dynamics.pipeline.user_code import load_target
from lm_dynamics.text.corpus import HeldOut


class Measurement(NamedTuple):
    rows: list[Row]
    words: pd.DataFrame  # a row per word type; empty if no probe gives them


class ProbeSuite:
    """It depends on the held-out text, the settings and the model's shape, never on its weights."""

    def __init__(
        self,
        analyses: Sequence[Analysis],
        held_out: HeldOut,
        model: LanguageModel,
        settings: SuiteSettings,
        folder: Path | None,
        extra: Sequence[Probe] = (),
        *,
        reuse: Path | None = None,
    ) -> None:
        """Taggers are kept in `folder` (a run's probes/). `reuse` is such a folder, only read."""
        # They are loaded before the taggers train, so that a misspelt name is reported at once.
        named = [load_target(entry, "probes.custom", held_out.seed) for entry in settings.custom]
        custom = [CustomProbe(probe, held_out.seed) for probe in (*named, *extra)]
        job = Probing(held_out, model, TaggerStore(settings, held_out.seed, folder, reuse))
        self.built_in: list[tuple[LiveProbe, Probe]] = []
        for live in sorted((a.probe for a in analyses if a.probe), key=lambda live: live.place):
            with job.unless_skipped(live.name):
                if probe := imported(live.prepare)(job):
                    self.built_in.append((live, probe))
        self.probe_set, self._codec = job.probe_set, model.codec
        for each in () if self.probe_set.words else custom:
            job.skip(each.name, f"the held-out text is too short for a probe set. {MORE_TEXT}")
        self._custom = [(each.name, each) for each in custom if self.probe_set.words]
        self.tagger_seconds, self.records = job.tagger_seconds, job.records
        self.summary = job.summary.model_dump(exclude_unset=True) | job.records
        """What summary.json holds under `probes`."""

    def measure(self, model: LanguageModel, recorded: Measurement | None = None) -> Measurement:
        """Run every probe. This changes nothing in the model, nor in the global generators.

        `recorded` is what the built-in probes gave for this model, if that is already known.
        """
        if model.codec != self._codec:
            raise CheckpointError(
                f"{model.origin.path or 'this model'} has another vocabulary or tokeniser than "
                "the model that the probes were prepared for.\nProbe one run at a time."
            )
        rows, words = recorded or Measurement([], pd.DataFrame())
        built_in = [] if recorded else [(live.name, probe) for live, probe in self.built_in]
        for name, probe in (*built_in, *self._custom):
            items = checked_rows(probe(model, self.probe_set), name)
            rows = rows + [row for row in items if isinstance(row, Row)]
            _refuse_repeats(rows, name)
            for table in (each for each in items if isinstance(each, pd.DataFrame)):
                if not words.empty:
                    raise SettingError(
                        f"the probe {name} gives a table of words, and another probe already has."
                        "\nGive its values as rows instead, with the word as their group."
                    )
                words = table
        return Measurement(rows, words)


def _refuse_repeats(rows: Sequence[Row], probe: str) -> None:
    """Figures would average two values that share a name, or drop one of them."""
    names = Counter((row.metric, row.layer, row.group, row.control) for row in rows)
    for (metric, layer, group, control), count in names.items():
        if count > 1 or metric in TRAINING_METRICS:
            raise SettingError(
                f"the probe {probe} gives {metric} for {layer=}, {group=}, {control=}, which is "
                "already recorded.\nGive each row a metric, layer, group or control of its own."
            )
