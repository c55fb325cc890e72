"""A one-layer LSTM that labels each word, and whose hidden layer a model is compared with."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lm_dynamics.models.arithmetic import measuring
from lm_dynamics.text.cutting import JOINT_MARKS, normalise

Words = Sequence[str]
UNKNOWN = 0
_MOST_VALUES = 30_000
_BATCH = 128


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
    """Always on the CPU in float32, so that it is the same ruler whatever trains the model."""

    def __init__(self, features: list[list[str]], labels: list[str], width: int, seed: int) -> None:
        super().__init__()
        self.features, self.labels, self.width, self.seed = features, labels, width, seed
        self._ids = [{value: id_ for id_, value in enumerate(f, UNKNOWN + 1)} for f in features]
        self._known: dict[str, list[int]] = {}
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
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
            for first in range(0, len(passages), _BATCH):
                batch = passages[first : first + _BATCH]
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
