from string import ascii_lowercase

import numpy as np
import pytest
import torch

from lm_dynamics import analyze
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary
from tests.report.test_explorer import browser, opener, show  # noqa: F401

WIDTH, KEPT = 64, 0.9
ROTATED = torch.tensor([1.0, -1.0] * (WIDTH // 2)) / WIDTH**0.5
TOPICS = [
    [f"{start}{a}{b}" for a in "bdfgklmnprst" for b in ascii_lowercase] for start in ("z", "quo")
]
LITTLE = {"trials": 20, "random_contexts": 3, "normalisation_tokens": 500, "window_passages": 32}
LITTLE |= {"feature_words": 2048, "directions": 2}


def topical(path, seed):
    """Sentences of 45 words, whose topic changes about once in 40 words."""
    rng = np.random.default_rng(seed)
    topics = (rng.random(45 * 90) < 0.025).cumsum() % 2
    words = np.reshape([rng.choice(TOPICS[topic]) for topic in topics], (-1, 45))
    path.write_text(" ".join(f"The {' '.join(row)}." for row in words))
    return path


def rememberer():
    """A plain RNN that keeps the topic along ROTATED, and predicts from it. Nothing else lasts."""
    vocabulary = Vocabulary(["<unk>", Tokenizer().eos_token, "The", ".", *TOPICS[0], *TOPICS[1]])
    shape = Architecture("rnn_tanh", len(vocabulary), WIDTH, (WIDTH,))
    network = RecurrentNetwork.from_seed(shape, 0)
    size = len(TOPICS[0])
    topic, rnn = torch.tensor([0.0] * 4 + [1] * size + [-1] * size), network.cells[0].rnn
    with torch.no_grad():
        words = network.embedding.weight
        words[-size:] = words[4:-size]  # so that nothing else tells the topics apart
        words += torch.outer(0.07 * (1 - KEPT) * topic - words @ ROTATED, ROTATED)
        rnn.weight_ih_l0[:], rnn.bias_ih_l0[:], rnn.bias_hh_l0[:] = torch.eye(WIDTH), 0, 0
        rnn.weight_hh_l0[:] = KEPT * torch.outer(ROTATED, ROTATED)
        network.decoder.weight[:] = 25 * torch.outer(topic, ROTATED)
    return LanguageModel(network, vocabulary, Tokenizer())


@pytest.fixture(scope="session")
def planted(once, tmp_path_factory):
    """The tables of `analysis=directions` on that model, with a second text."""

    def make():
        folder = tmp_path_factory.mktemp("topical")
        first, second = (topical(folder / f"{seed}.txt", seed) for seed in range(2))
        settings = LITTLE | {"condition": "position", "compare_text": str(second)}
        settings |= {"direction_passages": 8, "trials": 40, "normalisation_tokens": 4000}
        return dict(analyze(rememberer(), first, preset="directions", **settings).tables)

    return once("planted_direction", make)
