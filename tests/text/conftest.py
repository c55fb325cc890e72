import random

import pytest

from lm_dynamics.text.reading import read_text
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.tokenizer import Tokenizer

SENTENCES = [
    "“Don’t go,” said Mr. Thorn, and the well-known café fell silent for a while.",
    "J. R. Müller’s naïve fiancée had paid $1,200.50 for the piano—far too much.",
    "Why would anybody walk from the harbour to the señora’s old house at night?",
    "She thought it over (twice, they say), and then she wrote: “I can’t.”",
    "The rain had stopped by morning, and the roads were nearly dry again.",
    "Nobody answered!",
]


@pytest.fixture(scope="session")
def paragraphs():
    """Raw prose with accents, curly quotes, hyphens and abbreviations."""
    rng = random.Random(0)
    return [" ".join(rng.choices(SENTENCES, k=rng.randint(1, 6))) for _ in range(60)]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def read():
    """Path -> the sentences of each document, as lists of words joined by spaces."""

    def read(path, **settings):
        documents = read_text(path, Tokenizer(), DataSettings(**settings))
        return [[" ".join(s.words) for s in document.sentences] for document in documents]

    return read
