"""The training, validation and test splits: how they are chosen, and how they are stored."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.core.errors import DataError
from lm_dynamics.core.folders import atomic_write
from lm_dynamics.text.corpus.blocks import Block
from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.sources import TEST, TRAIN, VALID
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import UNKNOWN, Vocabulary

NAMES = ("train", "valid", "test")
LEFT_OUT = len(NAMES)
"""In place of a split, for a copy of a document that is held out."""

SHARES = {TEST: 0.2, VALID: 0.1}
HELD_OUT_TOKENS = 250_000
"""The most tokens in a validation or test split, unless the corpus comes with its own."""

# As shares of the size wanted for a split: the most that whole units may fill, the size at which
# no more are added, and the size below which the end of a training unit is added.
_OVERSHOOT = 1.25
_FULL = 0.98
_ENOUGH = 0.5

_MOST_LOST = 1e-4  # the share of unknown tokens up to which they hardly change the bits per byte

HELD_OUT_FILE = "held_out.json"


@dataclass(frozen=True)
class SplitPlan:
    """The corpus as consecutive stretches of tokens, each in one split."""

    starts: NDArray[np.int64]  # (stretches,)
    splits: NDArray[np.int8]  # (stretches,)
    cuts_a_unit: bool

    def assign(self, offsets: NDArray[np.int64]) -> NDArray[np.int8]:
        """The split of each sentence, given the (sentences + 1,) offsets of the sentences.

        A sentence that crosses from one split into another goes to the training split.
        """
        first, last = (
            self.splits[np.searchsorted(self.starts, tokens, side="right") - 1]
            for tokens in (offsets[:-1], np.maximum(offsets[:-1], offsets[1:] - 1))
        )
        return np.where(first == last, first, TRAIN).astype(np.int8)


def plan_splits(sizes: NDArray[np.int64], preset: NDArray[np.int8], seed: int) -> SplitPlan:
    """Assign units (documents or paragraphs) of these `sizes` to splits, whole where possible.

    `preset` has each unit's split so far. A held-out split that has no unit yet is filled from the
    training units, in an order drawn from `seed`. Where whole units cannot give it half its share,
    the end of the longest training unit makes up the rest.
    """
    splits = preset.copy()
    ends = np.cumsum(sizes)
    starts = ends - sizes
    order = np.random.default_rng(seed).permutation(len(sizes))
    cuts: list[tuple[int, int]] = []
    for split, share in SHARES.items():
        if (preset == split).any():
            continue
        wanted = min(int(share * sizes[preset != LEFT_OUT].sum()), HELD_OUT_TOKENS)
        uncut = (splits == TRAIN) & (ends - starts == sizes)
        chosen = _whole_units(sizes, order[uncut[order]], wanted)
        splits[chosen] = split
        held = int(sizes[chosen].sum())
        if held < _ENOUGH * wanted:
            longest = np.argmax((ends - starts) * (splits == TRAIN))
            taken = min(wanted - held, (ends[longest] - starts[longest]) // 2)
            if taken:
                ends[longest] -= taken
                cuts.append((ends[longest], split))

    cut_starts, cut_splits = np.array(cuts, np.int64).reshape(-1, 2).T
    starts = np.concatenate([starts, cut_starts])
    by_start = np.argsort(starts, kind="stable")
    splits = np.concatenate([splits, cut_splits.astype(np.int8)])
    return SplitPlan(starts[by_start], splits[by_start], bool(cuts))


def plan_with_copies(
    sizes: NDArray[np.int64],
    preset: NDArray[np.int8],
    documents: NDArray[np.int64],
    originals: NDArray[np.int64],
    seed: int,
) -> SplitPlan:
    """`plan_splits`, with each unit's document and the document that this is a copy of, or itself.

    A copy of a document that is wholly trained on is trained on too. Any other is left out.
    """
    plan = plan_splits(sizes, np.where(documents == originals, preset, np.int8(LEFT_OUT)), seed)
    units = np.searchsorted(np.cumsum(sizes) - sizes, plan.starts, side="right") - 1
    held_out = documents[units[np.isin(plan.splits, (VALID, TEST))]]
    is_trained = (plan.splits == LEFT_OUT) & ~np.isin(originals[units], held_out)
    return replace(plan, splits=np.where(is_trained, np.int8(TRAIN), plan.splits))


def find_originals(blocks: Iterable[Block]) -> dict[int, int]:
    """For each document that has the same words as another, the number of the one that counts.

    That is the first of them. Of a corpus that comes split, it is the first in its own held-out
    split or, for training text, in either.
    """
    digests: dict[int, tuple[int, bytes]] = {}  # by document: its split, and a hash of its words
    for block in blocks:
        words = np.array([hash(word) for word in block.text.types], np.int64)[block.text.words]
        pieces = np.searchsorted(block.text.texts, np.arange(len(block.documents) + 1))
        for document, (start, end) in zip(
            block.documents, pairwise(block.text.offsets[pieces].tolist()), strict=True
        ):
            if end > start:
                if document.number not in digests:
                    digest = hashlib.blake2b(digest_size=16)
                digest.update(words[start:end].data)
                digests[document.number] = document.split or TRAIN, digest.digest()
    first = {key: number for number, key in reversed(digests.items())}
    originals = {}
    for number, (split, text) in digests.items():
        splits = (VALID, TEST, TRAIN) if split == TRAIN else (split,)
        if (original := next(first[s, text] for s in splits if (s, text) in first)) != number:
            originals[number] = original
    return originals


def _whole_units(sizes: NDArray[np.int64], order: NDArray[np.int64], wanted: int) -> list[int]:
    """The first units in `order` that fit, until they hold about `wanted` tokens."""
    room = min(_OVERSHOOT * wanted, HELD_OUT_TOKENS)
    chosen, held = [], 0
    for unit in order:
        if held >= _FULL * wanted:
            break
        if held + sizes[unit] <= room:
            chosen.append(int(unit))
            held += sizes[unit]
    return chosen


@dataclass(frozen=True)
class Split:
    """Training, validation or test text. Offsets count tokens, and the last is the total."""

    ids: NDArray[np.integer]
    """(tokens,), read-only and of 16 bits if the vocabulary allows: convert each batch."""
    document_offsets: NDArray[np.int64]
    """Where each contiguous stretch of a document starts."""
    text_bytes: int | None = None
    """The size of its text in UTF-8, unless the tokens leave out some of that text."""

    @classmethod
    def open(cls, stem: Path, vocabulary: Vocabulary, text_bytes: int | None) -> "Split":
        """Map the files that a `SplitWriter` wrote."""
        return cls(
            np.memmap(stem.with_suffix(".ids"), _id_type(vocabulary), mode="r"),
            np.memmap(stem.with_suffix(".documents"), np.int64, mode="r"),
            text_bytes,
        )


class SplitWriter:
    """Writes one split as flat files of ids and offsets, a block at a time."""

    def __init__(self, stem: Path, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        self._stem, self._vocabulary, self._opening = stem, vocabulary, tokenizer.opening()
        self._hashes = {name: hashlib.sha256() for name in ("ids", "documents")}
        self._open_document = -1  # the previous sentence's document, or -1 if in another split
        self._bytes = self._written_unknowns = 0
        self.counts = np.zeros(len(vocabulary), np.int64)

    def add(self, block: Block, chosen: NDArray[np.bool_]) -> None:
        """Write the sentences of the block that belong to this split."""
        documents = np.where(chosen, block.document_numbers, -1)
        opens = (np.diff(documents, prepend=self._open_document) != 0)[chosen]
        self._open_document = documents[-1] if len(documents) else self._open_document
        if not chosen.any():
            return
        lengths = np.diff(block.offsets)
        ids = self._encode(block.types, block.tokens[np.repeat(chosen, lengths)])
        starts = (np.cumsum(lengths[chosen]) - lengths[chosen])[opens]
        for token in reversed(self._vocabulary.encode(self._opening)):
            ids = np.insert(ids, starts, token)
            starts += np.arange(len(starts))
        self._append("ids", ids)
        self._append("documents", starts + self.counts.sum())
        self.counts += np.bincount(ids, minlength=len(self.counts))
        text = block.text
        in_split = np.repeat(chosen, np.diff(text.offsets))
        words = np.bincount(text.words[in_split], minlength=len(text.types))
        self._bytes += int(words @ np.array([len(word.encode()) for word in text.types], int))
        self._bytes += int(text.spaces[in_split].sum() + text.ends_paragraph[chosen].sum())
        self._written_unknowns += int(words[[word == UNKNOWN for word in text.types]].sum())

    @property
    def text_bytes(self) -> int | None:
        """Of the words, the spaces between them and a newline after each paragraph.

        None if the vocabulary lacks some of the text, which a model would then not pay for.
        """
        unknown = self._vocabulary.unknown_id
        lost = 0 if unknown is None else self.counts[unknown] - self._written_unknowns
        return self._bytes if lost <= _MOST_LOST * self.counts.sum() else None

    def finish(self) -> list[str]:
        """Write the last offset, and return hashes of the ids and of the offsets."""
        self._append("documents", self.counts.sum(keepdims=True))
        return [written.hexdigest() for written in self._hashes.values()]

    def _encode(self, types: list[str], tokens: NDArray[np.integer]) -> NDArray[np.integer]:
        # Only the types in use: a vocabulary without an unknown token refuses any that it lacks.
        used = np.flatnonzero(np.bincount(tokens))
        table = np.zeros(len(types), _id_type(self._vocabulary))
        table[used] = self._vocabulary.encode(map(types.__getitem__, used.tolist()))
        return table[tokens]

    def _append(self, name: str, values: NDArray[np.integer]) -> None:
        self._hashes[name].update(values.data)
        with self._stem.with_suffix(f".{name}").open("ab") as file:
            file.write(values.data)


def _id_type(vocabulary: Vocabulary) -> type[np.integer]:
    return np.uint16 if len(vocabulary) <= 2**16 else np.int32


@dataclass(frozen=True)
class HeldOut:
    """Validation and test text, with all that probes need to know of the training text."""

    documents: list[Document]
    word_counts: dict[str, int]
    """How often each of these words, as `Tokenizer.fold` gives it, occurs in the training text."""
    fingerprint: str
    """The fingerprint of the corpus that the text is from."""
    seed: int
    all_counts: dict[str, int] | None = None
    """The training counts of the commonest words of all, in lower case. Older runs lack them."""

    def save(self, folder: Path) -> None:
        documents = [
            {"name": d.name, "topic": d.topic, "sentences": list(map(_packed, d.sentences))}
            for d in self.documents
        ]
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / HELD_OUT_FILE) as path:
            path.write_text(json.dumps(vars(self) | {"documents": documents}), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "HeldOut":
        path = folder / HELD_OUT_FILE
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            documents = [
                Document(tuple(_unpacked(*s) for s in d["sentences"]), d["topic"], d["name"])
                for d in content["documents"]
            ]
            counts, identity, seed = content["word_counts"], content["fingerprint"], content["seed"]
            return cls(documents, counts, identity, seed, content.get("all_counts"))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"The run's held-out text, {path}, is missing or damaged. Name a text: text=PATH"
            ) from error


def _packed(sentence: Sentence) -> list[Any]:
    spaces = "".join("01"[space] for space in sentence.spaces)
    return [sentence.words, spaces, sentence.ends_paragraph, sentence.tokenized]


def _unpacked(words: list[str], spaces: str, ends_paragraph: bool, tokenized: bool) -> Sentence:
    return Sentence(tuple(words), tuple(s == "1" for s in spaces), ends_paragraph, tokenized)
