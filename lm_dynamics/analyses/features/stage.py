"""What each unit tracks, and from which snapshot on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lm_dynamics.analyses.features import tables
from lm_dynamics.analyses.features.sample import (
    PASSAGES,
    SHORTEST,
    Family,
    Sample,
    Values,
    label_features,
    text_features,
)
from lm_dynamics.analyses.features.settings import FeatureSettings
from lm_dynamics.analyses.features.tables import FEATURE_SCORES
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.core.downloads import resolve
from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.measures.selectivity import joint_control, untrained_control
from lm_dynamics.models.cores import side_by_side
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Network
from lm_dynamics.models.units import UnitSpace
from lm_dynamics.pipeline.passages import spaces_named
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.text.codec import MOST_UNKNOWN
from lm_dynamics.text.documents import Document
from lm_dynamics.text.labelled import Annotated, read_labelled, read_treebank
from lm_dynamics.text.running import RunningText

_MOST_STATES = 2**26  # values held at once; if the layers have more, the text is read again
_RANKED_VALUES = 2**19  # so that a CPU's cache holds them
_EXAMPLES, _WORDS_BEFORE, _WORDS_AFTER = 3, 14, 4
_MOST_QUOTED_UNITS = 1500
_SLOWEST, _STRONGEST = 10, 3  # followed over training: units of a layer, and of each feature in it
_SHARP_AUC = 0.9
_INTERVAL = 2  # standard errors either way, for 95% from 64 passages
_UNTRAINED_UNITS, _MOST_UNTRAINED_UNITS = 32, 256  # of a layer; a narrow one takes several models
_PAIR = ["layer", "unit", "feature"]
Spaces = Sequence[UnitSpace]
_Twin = tuple[Network, Spaces]  # an untrained network, and its units
_Controls = dict[Any, float]  # by layer and feature
_Measured = tuple[pd.DataFrame, dict[int, list[Tensor]]]


class Features(Stage):
    gives = tables.TABLES
    every_snapshot = True

    def __init__(self, probes: SuiteSettings) -> None:
        self._probes = probes
        self._samples: list[tuple[Sample, list[Family]]] = []
        self._sources: dict[str, str] = {}  # by feature, the text that it is measured on
        self._earlier: dict[int, pd.DataFrame] = {}
        self._untrained: _Controls = {}

    def prepare(self, job: Job) -> None:
        with job.timed("features"):
            files = list(self._files(job))
            text = RunningText(job.material.text.documents)
            if sample := self._sample(job, text, "the text"):
                features = text_features(text, places := sample.places.ravel())
                has_treebank = any(name == "pos" for _, name, _ in files)
                if not has_treebank and (tags := text.tags(places)):
                    features |= label_features("pos", tags)
                elif not has_treebank:
                    job.note(
                        "Unit features leave out parts of speech, since the text is not English. "
                        "Name a treebank of its language: probes.treebank=FILE.conllu"
                    )
                self._add(job, sample, features, "the text")
            for path, name, sentences in files:
                job.plan.expect(f"file of {name} labels", crc32(path.read_bytes()))
                self._add_file(job, path.name, sentences)
        if self._samples:
            about = tables.FeatureSummary(
                state=job.plan.state,
                passages=PASSAGES,
                words=self._samples[0][0].places.size,
                false_positive_rate=1 / PASSAGES,
                measured_on=self._sources,
            )
            job.record(about)

    def _files(self, job: Job) -> Iterator[tuple[Path, str, list[Annotated]]]:
        probes = self._probes
        named = {"pos": probes.treebank} | {name: f.path for name, f in probes.labels.items()}
        paths = {name: resolve(source, "treebank") for name, source in named.items() if source}
        for name, path in paths.items():
            if not path.is_file():
                if "probes" not in job.summary:  # which has otherwise found the run's own tagger
                    raise DataError(f"{path} was not found, or is not a file.\nCheck the path.")
                job.note(f"Unit features leave out the labels of {path.name}, which was not found.")
            elif name == "pos":
                yield path, name, read_treebank(path, probes.encoding)
            else:
                sentences = read_labelled(path, probes.labels[name].column, probes.encoding)
                yield path, name, [(sentence, {name: labels}) for sentence, labels in sentences]

    def _add_file(self, job: Job, name: str, sentences: Sequence[Annotated]) -> None:
        document, text = Document(tuple(s for s, _ in sentences)), RunningText([])
        with suppress(DataError):  # the model can read none of it
            text = RunningText(job.model.codec.readable([document], name))
        if not (sample := self._sample(job, text, name)):
            return
        readable = set(text.sentences)
        kept = [each for each in sentences if each[0] in readable]
        features: dict[str, Values] = {}
        for column in sentences[0][1]:
            values = np.array([label for _, labels in kept for label in labels[column]], object)
            features |= label_features(column, values[sample.places.ravel()].tolist())
        self._add(job, sample, features, name)
        if (rate := np.mean([each.unknown_rate for each in sample.encoded])) > MOST_UNKNOWN:
            warn(f"The model reads {rate:.0%} of {name} as unknown, so its features say little.")

    def _sample(self, job: Job, text: RunningText, name: str) -> Sample | None:
        sample = Sample.of(text, job.model, job.plan.settings_of(FeatureSettings).feature_words)
        if sample is None:
            job.note(
                f"Unit features were not measured on {name}: their control needs {PASSAGES} "
                f"passages of {SHORTEST} words that the model can read."
            )
        return sample

    def _add(self, job: Job, sample: Sample, features: Mapping[str, Values], source: str) -> None:
        if taken := [name for name in features if name in self._sources]:
            raise DataError(
                f"{taken[0]} is already the name of a feature.\n"
                "Give those labels another name under probes.labels."
            )
        if families := list(sample.families(features)):
            self._samples.append((sample, families))
        self._sources |= {name: source for family in families for name in family.names}
        if names := ", ".join(name for name in features if name not in self._sources):
            job.note(f"These features hardly vary in {source}, and are left out: {names}.")

    def run(self, job: Job) -> StageTables:
        if not self._samples:
            return {}
        with job.timed("features"):
            if not job.is_last:
                scores = job.kept("features", lambda: self._of_units(job)[0][FEATURE_SCORES])
                self._earlier[job.step] = scores
                return {}
            rows, extremes = self._of_units(job)
            if (rows := rows[~rows.pop("is_dead")]).empty:
                job.note("Unit features were not measured, as all units are dead.")
                return {}
            order = _by_interest(rows, job.tables.get(UNITS.file))
            quoted = _quoted(self._samples[0][0], extremes, order.head(_MOST_QUOTED_UNITS))
            written = {
                tables.UNIT_FEATURES: rows.reset_index(drop=True),
                tables.UNIT_PASSAGES: quoted,
            }
            if job.steps:
                followed = _followed(rows, order)
                written[tables.FEATURES_OVER_TRAINING] = pd.concat(
                    followed[_PAIR].join(each[FEATURE_SCORES]).assign(step=step)
                    for step, each in (self._earlier | {job.step: rows}).items()
                )
            return written

    def of_spaces(self, job: Job, spaces: Spaces, untrained: _Twin) -> list[pd.DataFrame]:
        """unit_features.csv and unit_passages.jsonl for other units, of one space in a layer.

        The control is an untrained network with like units. Nothing, if the text gave no sample.
        """
        if not self._samples:
            return []
        controls = self._untrained_controls(job, spaces, [untrained])
        rows, extremes = self._measure(job, spaces, controls)
        rows = rows[~rows.pop("is_dead")].reset_index(drop=True)
        return [rows, _quoted(self._samples[0][0], extremes, rows.drop_duplicates(_PAIR[:2]))]

    def _of_units(self, job: Job) -> _Measured:
        network = job.model.network
        spaces = spaces_named(network, job.plan.state)
        if not self._untrained:  # they depend on the model's shape, so a series needs them once
            models = -(-_UNTRAINED_UNITS // min(space.count for space in spaces))
            seeds = job.rng("untrained features").integers(2**31, size=models).tolist()
            twins = ((network.control(seed), spaces) for seed in seeds)
            self._untrained = self._untrained_controls(job, spaces, twins)
        return self._measure(job, spaces, self._untrained)

    def _untrained_controls(self, job: Job, spaces: Spaces, twins: Iterable[_Twin]) -> _Controls:
        parts = []
        for network, theirs in twins:
            for sample, families in self._samples:
                for space, states in _layers(replace(job.model, network=network), theirs, sample):
                    some, layer = states[:, :_MOST_UNTRAINED_UNITS], space.site.layer
                    parts += [_compare(some, f, False)[0].assign(layer=layer) for f in families]
        tests = sum(space.count for space in spaces) * len(self._sources)
        effects = pd.concat(parts).groupby(["layer", "feature", "measure"])["effect"]
        return {
            (layer, feature): untrained_control(effect.to_numpy(float), measure == "auc", tests)
            for (layer, feature, measure), effect in effects
        }

    def _measure(self, job: Job, spaces: Spaces, of_untrained: _Controls) -> _Measured:
        """The rows of unit_features.csv, and by layer what `_extremes` gives."""
        activity = job.material.text.activity(job.model.network, spaces)
        parts, largest, extremes = [], dict[tuple[int, str], Tensor](), {}
        for sample, families in self._samples:
            for space, states in _layers(job.model, spaces, sample):
                site, is_dead = space.site, activity[space].dead
                states[:, torch.from_numpy(is_dead)] = 0
                if job.is_last and site.layer not in extremes:
                    extremes[site.layer] = _extremes(states)
                for family in families:
                    rows, most = _compare(states, family, job.is_last)
                    parts.append(rows.assign(layer=site.layer, is_dead=is_dead[rows["unit"]]))
                    largest |= {(site.layer, f): most[..., n] for n, f in enumerate(family.names)}
        rows = pd.concat(parts).sort_values(["layer", "unit"], kind="stable", ignore_index=True)
        which = pd.Index(list(largest)).get_indexer(rows.set_index(["layer", "feature"]).index)
        is_auc = rows["measure"] == "auc"

        def score(effect: Any) -> Any:
            return np.where(is_auc, (1 + effect) / 2, effect).astype(np.float64).round(6)

        controls = [joint_control(x).numpy()[which] for x in torch.stack([*largest.values()], 2)]
        untrained = np.array([of_untrained[key] for key in largest])[which]
        effect, control = rows.pop("effect"), np.maximum(controls[0], untrained).clip(max=1)
        half = _INTERVAL * rows.pop("error")
        low, high = effect.abs() - half, (effect.abs() + half).clip(upper=1)
        rows = rows.assign(score=score(effect.abs()), score_low=score(low), score_high=score(high))
        rows = rows.assign(control=score(control), selective=score(low) > score(control))
        rows["correlation"] = rows["correlation"].astype(np.float64).round(6)
        if job.is_last:
            is_sharp = is_auc & (rows["score"] >= _SHARP_AUC)
            strength = rows["correlation"].abs().mask(is_sharp, 2 * rows["score"] - 1)
            rows["strength"] = strength.round(6)
            within = rows.pop("within") * np.sign(effect)
            rows["within_word"] = score(within)
            rows["beyond_word"] = rows["selective"] & (within > controls[1])
        return rows, extremes


def _layers(
    model: LanguageModel, spaces: Spaces, sample: Sample
) -> Iterator[tuple[UnitSpace, Tensor]]:
    size = max(1, _MOST_STATES // (max(space.count for space in spaces) * sample.places.size))
    for some in (spaces[first : first + size] for first in range(0, len(spaces), size)):
        states = sample.states(model, some)
        for space in some:
            yield space, states.pop(space.site).nan_to_num_()


def _compare(states: Tensor, family: Family, within: bool) -> tuple[pd.DataFrame, Tensor]:
    """A row for each unit and feature, and the largest effects: (1 or 2, shifts, features)."""
    some = states.split(max(16, _RANKED_VALUES // len(states)), dim=1)
    scores = side_by_side(
        lambda x: family.labels.compare(x[family.words].T.contiguous().numpy(), within), some
    )
    correlations, effects = zip(*scores, strict=True)
    units, features = np.indices((states.shape[1], len(family.names))).reshape(2, -1)
    columns = {
        "unit": units,
        "feature": np.array(family.names, object)[features],
        "measure": np.where(family.binary, "auc", "spearman").astype(object)[features],
        "correlation": torch.cat(correlations).flatten().numpy(),
        "error": torch.cat([each[0].error for each in effects]).flatten().numpy(),
    }
    largest = []
    for name, parts in zip(("effect", "within"), zip(*effects, strict=True), strict=False):
        columns[name] = torch.cat([part.real for part in parts]).flatten().numpy()
        largest.append(torch.stack([part.largest for part in parts]).amax(0))
    return pd.DataFrame(columns), torch.stack(largest)


def _extremes(states: Tensor) -> list[Tensor]:
    """Each unit's highest and lowest values, no two from one passage, and their words' numbers."""
    by_passage, ends = states.view(PASSAGES, -1, states.shape[1]), []
    for is_highest, (values, words) in ((True, by_passage.max(1)), (False, by_passage.min(1))):
        values, passages = values.topk(_EXAMPLES, dim=0, largest=is_highest)
        ends.append((values, passages * by_passage.shape[1] + words.gather(0, passages)))
    return [torch.cat(both) for both in zip(*ends, strict=True)]


def _by_interest(rows: pd.DataFrame, units: pd.DataFrame | None) -> pd.DataFrame:
    """Each unit's strongest feature. The layers' slowest units come first, then the strongest."""
    best = rows.sort_values(["selective", "strength"], ascending=False, kind="stable")
    best = best.drop_duplicates(["layer", "unit"]).assign(is_slow=False)
    if units is not None:
        slow = units[units["slow_rank"] <= _SLOWEST].set_index(["layer", "unit"]).index
        best["is_slow"] = best.set_index(["layer", "unit"]).index.isin(slow)
    return best.sort_values("is_slow", ascending=False, kind="stable")


def _followed(rows: pd.DataFrame, order: pd.DataFrame) -> pd.DataFrame:
    selective = rows[rows["selective"]]
    ranks = selective["strength"].groupby([rows["layer"], rows["feature"]])
    strongest = selective.index[ranks.rank("first", ascending=False) <= _STRONGEST]
    return rows.loc[strongest.union(order.index[order["is_slow"]]).sort_values()]


def _quoted(sample: Sample, extremes: dict[int, list[Tensor]], units: pd.DataFrame) -> pd.DataFrame:
    words, places = sample.text.words, sample.places.ravel()
    spaces = [
        " " * (space or (sentence.ends_paragraph and n == len(sentence.words)))
        for sentence in sample.text.sentences
        for n, space in enumerate(sentence.spaces, 1)
    ]

    def written(start: int, stop: int) -> str:
        return "".join(map(str.__add__, words[start:stop], spaces[start:stop]))

    rows, ends = [], ["highest"] * _EXAMPLES + ["lowest"] * _EXAMPLES
    for layer, unit in sorted(zip(units["layer"], units["unit"], strict=True)):
        values, numbers = (x[:, unit].tolist() for x in extremes[layer])
        for end, value, at in zip(ends, values, places[numbers].tolist(), strict=True):
            before = written(max(at - _WORDS_BEFORE, 0), at)
            after = (spaces[at] + written(at + 1, at + 1 + _WORDS_AFTER)).rstrip()
            rows.append((layer, unit, end, float(f"{value:.6g}"), before, words[at], after))
    return pd.DataFrame(rows, columns=tables.UNIT_PASSAGES.names)


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.asks_for("features"):
        yield Features(job.plan.settings_of(SuiteSettings))
