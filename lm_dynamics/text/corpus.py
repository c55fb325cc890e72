"""A corpus ready for training: prepared once, cached by content and settings, memory-mapped."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.errors import DataError, warn
from lm_dynamics.store.cache import cached_folder, fingerprint
from lm_dynamics.text.building import DESCRIPTION, TOKEN_COUNTS, Order, build_corpus
from lm_dynamics.text.held_out import HeldOut
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.sources import find_source
from lm_dynamics.text.split_files import Split
from lm_dynamics.text.splits import NAMES
from lm_dynamics.text.tokenizer import Level, Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

_VERSION = 3
"""Raise this whenever the same text and settings would give other files."""


@dataclass(frozen=True)
class Corpus:
    """The three splits as ids, and what the ids mean."""

    train: Split
    valid: Split
    test: Split
    vocabulary: Vocabulary
    tokenizer: Tokenizer
    token_counts: NDArray[np.int64]
    """How often each id occurs in the training split."""
    fingerprint: str
    """A hash of the vocabulary, the tokeniser and the splits, wherever and however the text is
    stored."""
    folder: Path

    def held_out(self) -> HeldOut:
        """The validation and test text as words, for probes and analysis."""
        return HeldOut.load(self.folder)


def prepare_corpus(
    settings: DataSettings,
    level: Level,
    vocabulary: Vocabulary | None = None,
    tokenizer: Tokenizer | None = None,
    data_hash: str | None = None,
) -> Corpus:
    """The corpus at `settings.path`, in a given model's vocabulary and tokeniser or in its own.

    `data_hash` is that of a run to be resumed. If only the legacy reading of the text has that
    hash, the run goes on with that reading.
    """
    order = Order(find_source(settings.path), settings, level, vocabulary, tokenizer)
    corpus = _prepared(order)
    if data_hash not in (None, corpus.fingerprint):
        with suppress(DataError):
            legacy = _prepared(replace(order, legacy=True))
            if legacy.fingerprint == data_hash:
                warn(
                    "This run goes on reading its corpus as it began to, which loses line ends or "
                    "tokens that the model knows. A new run would keep them."
                )
                return legacy
    return corpus


def _prepared(order: Order) -> Corpus:
    vocabulary, tokenizer = order.vocabulary, order.tokenizer
    key = {
        "version": _VERSION,
        "content": order.source.digest(),
        "settings": order.settings.model_dump(exclude={"path"}),
        "level": order.level,
        "legacy": order.legacy,
        "vocabulary": vocabulary and fingerprint([vocabulary.tokens, vocabulary.unknown]),
        "tokenizer": tokenizer and asdict(tokenizer),
    }
    built_now = False

    def build(folder: Path) -> None:
        nonlocal built_now
        build_corpus(order, folder)
        built_now = True

    folder = cached_folder("corpora", key, build)
    description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
    if not built_now:
        for message in description["warnings"]:
            warn(message)

    vocabulary = Vocabulary(description["tokens"], description["unknown"])
    train, valid, test = (Split.open(folder / name, vocabulary) for name in NAMES)
    return Corpus(
        train=train,
        valid=valid,
        test=test,
        vocabulary=vocabulary,
        tokenizer=Tokenizer(**description["tokenizer"]),
        token_counts=np.load(folder / TOKEN_COUNTS),
        fingerprint=description["fingerprint"],
        folder=folder,
    )
