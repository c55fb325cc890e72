"""The held-out text of a corpus, as a run keeps it for probing and analysis."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_dynamics.errors import DataError
from lm_dynamics.store.files import atomic_write
from lm_dynamics.text.documents import Document, Sentence

FILE_NAME = "held_out.json"


@dataclass(frozen=True)
class HeldOut:
    """Validation and test text, with all that probes need to know of the training text."""

    documents: list[Document]
    word_counts: dict[str, int]
    """How often each of these words, as `Tokenizer.fold` gives it, occurs in the training text."""
    fingerprint: str
    """That of the corpus."""
    seed: int

    def save(self, folder: Path) -> None:
        """Write one JSON file into the folder."""
        content = {
            "fingerprint": self.fingerprint,
            "seed": self.seed,
            "word_counts": self.word_counts,
            "documents": [
                {"name": d.name, "topic": d.topic, "sentences": list(map(_packed, d.sentences))}
                for d in self.documents
            ],
        }
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / FILE_NAME) as path:
            path.write_text(json.dumps(content), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "HeldOut":
        """Read what `save` wrote."""
        path = folder / FILE_NAME
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            documents = [
                Document(tuple(_unpacked(*s) for s in d["sentences"]), d["topic"], d["name"])
                for d in content["documents"]
            ]
            return cls(documents, content["word_counts"], content["fingerprint"], content["seed"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"The run's held-out text, {path}, is missing or damaged. Name a text: text=PATH"
            ) from error


def _packed(sentence: Sentence) -> list[Any]:
    spaces = "".join("01"[space] for space in sentence.spaces)
    return [sentence.words, spaces, sentence.ends_paragraph, sentence.tokenized]


def _unpacked(words: list[str], spaces: str, ends_paragraph: bool, tokenized: bool) -> Sentence:
    return Sentence(tuple(words), tuple(s == "1" for s in spaces), ends_paragraph, tokenized)
