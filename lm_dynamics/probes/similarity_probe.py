"""How alike each layer is to each tagger's hidden layer, with the controls."""

from collections.abc import Iterator, Mapping

from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.probes.probe_set import ProbeSet
from lm_dynamics.probes.references import References, misaligned, scores
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.probes.tagger import Tagger
from lm_dynamics.store.metrics import Row


class SimilarityProbe:
    """`taggers` is keyed by group and control: ("pos", ""), and ("pos", "shuffled") if wanted."""

    def __init__(
        self,
        taggers: Mapping[tuple[str, str], Tagger],
        probe_set: ProbeSet,
        settings: ProbeSettings,
    ) -> None:
        views, text = {}, (probe_set.passages, probe_set.warmup)
        for (group, control), tagger in taggers.items():
            views[group, control] = tagger.states(*text)
            if not control:
                views[group, "untrained"] = tagger.untrained().states(*text)
                views[group, "misaligned"] = misaligned(views[group, ""], probe_set)
        self._references, self._settings = References(views), settings

    def __call__(self, model: LanguageModel, probe_set: ProbeSet, /) -> Iterator[Row]:
        for found in self._references.compare(probe_set.batches(model)):
            kept = found.directions.holding(self._settings.variance)
            yield Row("svcca_directions", kept, found.layer)
            for (group, control), pair in found.pairs.items():
                for metric, value in scores(pair, self._settings).items():
                    yield Row(metric, value, found.layer, group, control)

    def tagger_directions(self, group: str) -> int:
        """How many directions of this tagger SVCCA keeps."""
        return self._references.directions[group, ""].holding(self._settings.variance)
