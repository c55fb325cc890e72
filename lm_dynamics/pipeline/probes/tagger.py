"""A one-layer LSTM that labels each word, and whose hidden layer a model is compared with."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lm_dynamics.models.arithmetic import measuring, strict_float32
from lm_dynamics.models.cores import drawing_weights, stop_if_unwanted
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.text.cutting import JOINT_MARKS, normalise

Words = Sequence[str]
UNKNOWN = 0
_MOST_VALUES = 30_000
_READ_BATCH = 128


def spelling_features(word: str) -> tuple[str, str, str]:
    """The word in lower case, its ending and its shape ("Xx", "9,9").

    The last two still say something of a word that the tagger has never seen.
    """
    word = JOINT_MARKS.get(word, word)  # WikiText's "@-@" is a treebank's "-"
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "9" if c.isdigit() else c for c in word
    )
    shape = "".join(kind for kind, _ in itertools.groupby(kinds))
    return word.lower(), word.lower()[-3:], shape


def feature_values(words: Iterable[str]) -> list[list[str]]:
    """For each of the three features, the values that get an embedding, commonest first."""
    counts: list[Counter[str]] = [Counter(), Counter(), Counter()]
    for word, count in Counter(words).items():
        for feature, value in zip(counts, spelling_features(word), strict=True):
            feature[value] += count
    return [[value for value, _ in feature.most_common(_MOST_VALUES)] for feature in counts]


class Tagger(nn.Module):
    """It always runs on the CPU in float32, so its states do not depend on the model's device."""

    def __init__(self, features: list[list[str]], labels: list[str], width: int, seed: int) -> None:
        super().__init__()
        self.features, self.labels, self.width, self.seed = features, labels, width, seed
        self._ids = [{value: id_ for id_, value in enumerate(f, UNKNOWN + 1)} for f in features]
        self.lexicon: dict[str, str] = {}  # each training word's commonest label
        self.scores: dict[str, float] = {}
        self._known: dict[str, list[int]] = {}
        with drawing_weights(seed):
            self.embeddings = nn.ModuleList(nn.Embedding(len(f) + 1, width) for f in features)
            self.lstm = nn.LSTM(width, width)
            self.readout = nn.Linear(width, len(labels))
            for weight in self.embeddings.parameters():
                nn.init.uniform_(weight, -0.1, 0.1)
            self.float()

    def untrained(self) -> "Tagger":
        """This tagger as it was before training."""
        return Tagger(self.features, self.labels, self.width, self.seed)

    def encode(self, words: Words) -> Tensor:
        """(words, 3): the id of each feature."""
        for word in set(words).difference(self._known):
            seen = word if word.lower() in self._ids[0] else normalise(word)  # as in a treebank
            pairs = zip(self._ids, spelling_features(seen), strict=True)
            self._known[word] = [ids.get(value, UNKNOWN) for ids, value in pairs]
        return torch.tensor([self._known[word] for word in words], device="cpu")

    def embed(self, ids: Tensor) -> Tensor:
        """(..., 3) -> (..., width)."""
        word, ending, shape = (table(ids[..., i]) for i, table in enumerate(self.embeddings))
        return word + ending + shape

    def states(self, passages: Sequence[Words], warmup: int) -> Tensor:
        """(words beyond each passage's warm-up, width), each passage read from a zero state."""
        states = []
        with measuring(self):
            for first in range(0, len(passages), _READ_BATCH):
                batch = passages[first : first + _READ_BATCH]
                hidden, _ = self.lstm(self.embed(pad_sequence([self.encode(p) for p in batch])))
                states += [hidden[warmup : len(words), i] for i, words in enumerate(batch)]
            return torch.cat(states)

    def predict(self, passages: Sequence[Words], warmup: int) -> list[str]:
        """A label for each row of `states`."""
        with measuring(self):
            best = self.readout(self.states(passages, warmup)).argmax(dim=-1)
        return [self.labels[index] for index in best.tolist()]

    def unknown_rate(self, words: Words) -> float:
        return int((self.encode(words)[:, 0] == UNKNOWN).sum()) / len(words)


_BATCH = 16
_MOST_EPOCHS = 20
_LEARNING_RATE = 0.01
_DROPOUT = 0.2
_UNLABELLED = -100


class Example(NamedTuple):
    """A passage, and each word's label if it has one."""

    words: Sequence[str]
    labels: Sequence[str | None]


class Examples(NamedTuple):
    training: list[Example]
    test: list[Example]


def train_tagger(examples: Examples, settings: SuiteSettings, seed: int) -> Tagger:
    """The result depends on the arguments alone, whatever gradient mode the caller is in."""
    features = feature_values(word for example in examples.training for word in example.words)
    labels = sorted({label for _, label in _labelled(examples.training)})
    tagger = Tagger(features, labels, settings.tagger_width, seed)
    with torch.inference_mode(False), torch.enable_grad(), strict_float32(torch.device("cpu")):
        _fit(tagger, examples.training, settings.tagger_steps, seed)
    tagger.lexicon = commonest_labels(examples.training)
    tagger.scores = _scores(tagger, examples, settings.warmup)
    return tagger


def commonest_labels(examples: Sequence[Example]) -> dict[str, str]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for word, label in _labelled(examples):
        counts[word][label] += 1
    return {word: labels.most_common(1)[0][0] for word, labels in counts.items()}


def permuted(examples: list[Example], by_passage: bool, seed: int) -> list[Example]:
    """Every passage takes the label of another, or every word type the commonest of another."""
    rng = np.random.default_rng(seed)
    if by_passage:
        donors = zip(examples, rng.permutation(len(examples)), strict=True)
        return [Example(words, [examples[n].labels[0]] * len(words)) for (words, _), n in donors]
    lexicon = commonest_labels(examples)
    labels = list(lexicon.values())
    donated = dict(zip(lexicon, (labels[n] for n in rng.permutation(len(labels))), strict=True))
    return [Example(words, [donated.get(word) for word in words]) for words, _ in examples]


def _fit(tagger: Tagger, examples: Sequence[Example], most_steps: int, seed: int) -> None:
    index = {None: _UNLABELLED} | {label: number for number, label in enumerate(tagger.labels)}
    inputs = [tagger.encode(example.words) for example in examples]
    targets = [torch.tensor([index[label] for label in e.labels], device="cpu") for e in examples]
    # Rare features are often replaced by the unknown one, so that its embedding is trained too.
    hiding = [0.5 / (0.5 + ids.bincount()) for ids in torch.cat(inputs).T]
    batches = math.ceil(len(examples) / _BATCH)
    steps = min(most_steps, _MOST_EPOCHS * batches)
    optimizer = torch.optim.Adam(tagger.parameters(), _LEARNING_RATE, fused=True)
    rng = np.random.default_rng(seed)

    def uniform(like: Tensor) -> Tensor:
        return torch.from_numpy(rng.random(tuple(like.shape), dtype=np.float32))

    def dropped(x: Tensor) -> Tensor:
        return x * ((uniform(x) >= _DROPOUT) / (1 - _DROPOUT)).float()

    epochs = (np.array_split(rng.permutation(len(examples)), batches) for _ in range(_MOST_EPOCHS))
    for step, batch in zip(range(steps), itertools.chain.from_iterable(epochs), strict=False):
        stop_if_unwanted()
        ids = pad_sequence([inputs[i] for i in batch])  # (time, batch, 3)
        labels = pad_sequence([targets[i] for i in batch], padding_value=_UNLABELLED)
        chance = torch.stack([odds[ids[..., i]] for i, odds in enumerate(hiding)], dim=-1)
        embedded = tagger.embed(ids.masked_fill(uniform(ids) < chance, UNKNOWN))
        logits = tagger.readout(dropped(tagger.lstm(dropped(embedded))[0]))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=_UNLABELLED)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 * (1 - step / steps))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(tagger.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _scores(tagger: Tagger, examples: Examples, warmup: int) -> dict[str, float]:
    """Score the test words beyond the warm-up. Both baselines use the training examples alone."""
    counts = Counter(label for _, label in _labelled(examples.training))
    majority = counts.most_common(1)[0][0]
    truth = [pair for e in examples.test for pair in list(zip(*e, strict=True))[warmup:]]
    predicted = tagger.predict([example.words for example in examples.test], warmup)
    right = np.array(
        [
            (guess == label, majority == label, tagger.lexicon.get(word, majority) == label)
            for (word, label), guess in zip(truth, predicted, strict=True)
            if label is not None
        ]
    )
    names = ("accuracy", "majority_baseline", "per_word_baseline")
    sizes = {"labels": len(counts), "training_words": counts.total(), "test_words": len(right)}
    return dict(zip(names, right.mean(axis=0).tolist(), strict=True)) | sizes


def _labelled(examples: Sequence[Example]) -> Iterator[tuple[str, str]]:
    pairs = (pair for example in examples for pair in zip(*example, strict=True))
    return ((word, label) for word, label in pairs if label is not None)
