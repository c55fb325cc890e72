"""One split on disk: flat files of ids and offsets, appended to once and then memory-mapped."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.text.blocks import Block
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary

_ARRAYS = ("ids", "documents", "sentences")


@dataclass(frozen=True)
class Split:
    """Training, validation or test text. The offsets count tokens and end with their number."""

    ids: NDArray[np.integer]
    """(tokens,), read-only and of 16 bits if the vocabulary allows: convert each batch."""
    document_offsets: NDArray[np.int64]
    """Where each contiguous stretch of a document starts."""
    sentence_offsets: NDArray[np.int64]

    @classmethod
    def open(cls, stem: Path, vocabulary: Vocabulary) -> "Split":
        """Map the files that a `SplitWriter` wrote."""
        return cls(
            np.memmap(stem.with_suffix(".ids"), _id_type(vocabulary), mode="r"),
            np.memmap(stem.with_suffix(".documents"), np.int64, mode="r"),
            np.memmap(stem.with_suffix(".sentences"), np.int64, mode="r"),
        )


class SplitWriter:
    """Appends the chosen sentences of block after block."""

    def __init__(self, stem: Path, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        self._stem = stem
        self._vocabulary = vocabulary
        self._opening = tokenizer.opening()
        self._hashes = {name: hashlib.sha256() for name in _ARRAYS}
        self._open_document = -1  # that of the sentence before, if this split has it
        self.counts = np.zeros(len(vocabulary), np.int64)

    def add(self, block: Block, chosen: NDArray[np.bool_]) -> None:
        """Write the sentences of the block that belong to this split."""
        documents = np.concatenate([[self._open_document], np.where(chosen, block.documents, -1)])
        self._open_document = documents[-1]
        if not chosen.any():
            return
        opens = (np.diff(documents) != 0)[chosen]
        lengths = np.diff(block.offsets)
        ids = self._encode(block.types, block.tokens[np.repeat(chosen, lengths)])
        starts = np.cumsum(lengths[chosen]) - lengths[chosen]
        for token in reversed(self._vocabulary.encode(self._opening)):
            ids = np.insert(ids, starts[opens], token)
            starts += np.cumsum(opens) - opens

        starts += self.counts.sum()
        self._append("ids", ids)
        self._append("documents", starts[opens])
        self._append("sentences", starts)
        self.counts += np.bincount(ids, minlength=len(self.counts))

    def finish(self) -> list[str]:
        """Close the offsets, and return hashes of the ids and of the documents' places."""
        for name in ("documents", "sentences"):
            self._append(name, self.counts.sum(keepdims=True))
        return [self._hashes[name].hexdigest() for name in ("ids", "documents")]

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
