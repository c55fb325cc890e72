"""Preparing a corpus for training, once for each content and settings.

The text is tokenised into blocks on disk. Further passes over the blocks choose the splits, count
the vocabulary and write the ids, with one block in memory at a time. The result is cached.
"""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.core.cache import cached_folder, fingerprint
from lm_dynamics.core.errors import DataError, collected_warnings, warn
from lm_dynamics.text.corpus.blocks import Block, write_blocks
from lm_dynamics.text.corpus.splits import (
    HELD_OUT_TOKENS,
    LEFT_OUT,
    NAMES,
    HeldOut,
    Split,
    SplitPlan,
    SplitWriter,
    find_originals,
    plan_with_copies,
)
from lm_dynamics.text.documents import Document, Sentence
from lm_dynamics.text.layout import warn_if_unspaced
from lm_dynamics.text.reading import DocumentInfo, Reader, no_text
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.sources import TEST, TRAIN, VALID, Source, find_source
from lm_dynamics.text.tokenizer import NUMBER_MARKS, Level, Tokenizer
from lm_dynamics.text.vocabulary import EOS, UNKNOWN, Vocabulary

_VERSION = 7
"""Raise this whenever the same text and settings would give other files."""

_DESCRIPTION = "corpus.json"
_TOKEN_COUNTS = "token_counts.npy"

COUNTED_TYPES = 2_000_000
"""The most distinct tokens that are held in memory while the vocabulary is counted."""

_FEWEST_TOKENS = {TRAIN: 100, VALID: 2, TEST: 2}
_AMPLE_TOKENS = 5_000
_LEGACY_FAULTS = {
    1: "It may train on copies of held-out documents, ignore the corpus's own split, or lose the "
    "space before a text's first subword.",
    2: "It loses line ends or tokens that the model knows.",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorpusRequest:
    """What is to be prepared. A vocabulary and a tokeniser are given for a foreign model."""

    source: Source
    settings: DataSettings
    level: Level
    vocabulary: Vocabulary | None
    tokenizer: Tokenizer | None
    legacy: int = 0
    """Read as older runs did. With 1, equal documents are split like any others, and subwords
    have no space before a text. With 2, lines without spaces are also joined, and every token is
    normalised."""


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
    settings: DataSettings
    comes_split: bool
    """Whether it has validation and test files of its own."""

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings that read and split it, wherever it lies."""
        return self.settings.model_dump(exclude={"path"})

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

    `data_hash` is that of a run to be resumed. If the corpus has that fingerprint only when it is
    read as older runs read it, then it is read that way.
    """
    request = CorpusRequest(find_source(settings.path), settings, level, vocabulary, tokenizer)
    corpus = _prepared(request)
    if data_hash in (None, corpus.fingerprint):
        return corpus
    source = find_source(settings.path, by_count=True)
    for legacy in (1, 2):
        with suppress(DataError):
            older = _prepared(replace(request, source=source, legacy=legacy))
            if older.fingerprint == data_hash:
                warn(
                    "The run began under an earlier way of reading the corpus, and keeps to it. "
                    f"{_LEGACY_FAULTS[legacy]} A new run does not."
                )
                return older
    return corpus


def _prepared(request: CorpusRequest) -> Corpus:
    vocabulary, tokenizer = request.vocabulary, request.tokenizer
    key = {
        "version": _VERSION,
        "content": request.source.digest(),
        "settings": request.settings.model_dump(exclude={"path"}),
        "level": request.level,
        "legacy": request.legacy,
        "vocabulary": vocabulary and fingerprint([vocabulary.tokens, vocabulary.unknown]),
        "tokenizer": tokenizer and tokenizer.stored(),
    }
    with collected_warnings():  # so that a corpus that is built here does not warn twice
        folder = cached_folder("corpora", key, lambda folder: build_corpus(request, folder))
        description = json.loads((folder / _DESCRIPTION).read_text(encoding="utf-8"))
        for message in description["warnings"]:
            warn(message)

    if vocabulary is None or tokenizer is None or tokenizer.level != "subword":
        vocabulary = Vocabulary(description["tokens"], description["unknown"])
        tokenizer = Tokenizer(**description["tokenizer"])
    return Corpus(
        **{name: Split.open(folder / name, vocabulary) for name in NAMES},
        vocabulary=vocabulary,
        tokenizer=tokenizer,
        token_counts=np.load(folder / _TOKEN_COUNTS),
        fingerprint=description["fingerprint"],
        folder=folder,
        settings=request.settings,
        comes_split={VALID, TEST} <= {part.split for part in request.source.parts},
    )


@dataclass(frozen=True)
class _PlannedBlocks:
    """The blocks on disk, each with the split of each of its sentences."""

    paths: list[Path]
    plan: SplitPlan

    def __iter__(self) -> Iterator[tuple[Block, NDArray[np.int8]]]:
        start = 0
        for block in map(Block.load, self.paths):
            yield block, self.plan.assign(start + block.offsets)
            start += len(block.tokens)


def build_corpus(request: CorpusRequest, folder: Path) -> None:
    """Fill the folder with all that a `Corpus` reads."""
    logger.info("Tokenising %s (later runs reuse the result).", request.source.path)
    settings = request.settings
    with collected_warnings() as warnings, TemporaryDirectory(dir=folder) as scratch:
        reader = Reader(request.source, settings)
        layout = reader.layout = replace(
            reader.layout, joins_unspaced=request.legacy > 1, first_space=not request.legacy
        )
        # Its own tokeniser gives raw text the same conventions as this corpus.
        tokenizer = request.tokenizer or Tokenizer(
            level=request.level,
            lowercase=settings.lowercase,
            spaces=settings.spaces or ("between_words" if layout.tokenized else "original"),
            eos=settings.eos or ("sentence" if layout.lines == "sentences" else "paragraph"),
            style=layout.style,
        )
        tokenizer = tokenizer.for_vocabulary(None if request.legacy > 1 else request.vocabulary)
        written = write_blocks(reader.pieces(), tokenizer, layout, Path(scratch))
        blocks = _planned(written, request)
        reader.warn_of_guesses()
        vocabulary = request.vocabulary or _vocabulary(blocks, tokenizer, settings.vocab_size)
        stored = tokenizer.stored()
        if request.tokenizer is None and _is_lower_case(blocks):
            tokenizer = replace(tokenizer, lowercase=True)  # which changes no id, nor the hash
        documents = _held_out_documents(blocks)
        word_counts = {
            tokenizer.fold(w): 0 for d in documents for s in d.sentences for w in s.words
        }
        writers = [SplitWriter(folder / name, vocabulary, tokenizer) for name in NAMES]
        for block, splits in blocks:
            for split, writer in enumerate(writers):
                writer.add(block, splits == split)
            trained = _counts(block.text.types, block.text.words, block.text.offsets, splits)
            for word, count in trained.items():
                if (folded := tokenizer.fold(word)) in word_counts:
                    word_counts[folded] += count
    _check_lengths(writers, request.source)

    description = {"tokens": vocabulary.tokens, "unknown": vocabulary.unknown, "tokenizer": stored}
    identity = fingerprint([description, [writer.finish() for writer in writers]])
    unhashed = {"tokenizer": tokenizer.stored(), "fingerprint": identity, "warnings": warnings}
    (folder / _DESCRIPTION).write_text(json.dumps(description | unhashed), encoding="utf-8")
    np.save(folder / _TOKEN_COUNTS, writers[TRAIN].counts)
    HeldOut(documents, word_counts, identity, settings.seed).save(folder)


def _planned(written: Iterable[Path], request: CorpusRequest) -> _PlannedBlocks:
    """The blocks, with each unit (a document or a paragraph) assigned to a split."""
    paths: list[Path] = []
    units = []  # by block, its units' first tokens, their splits so far and their documents
    tokens, words, document = 0, 0, -1
    for path in written:
        block = Block.load(path)
        numbers = np.concatenate([[document], block.document_numbers])
        opens = np.diff(numbers) != 0
        if request.level == "word" and not paths:
            warn_if_unspaced(map(block.text.types.__getitem__, block.text.words), "The corpus")
        if request.settings.split == "paragraph":
            opens |= np.roll(block.text.ends_paragraph, 1)
        splits = np.array([info.split or TRAIN for info in block.documents], np.int8)
        firsts = tokens + block.offsets[:-1][opens]
        units.append((firsts, splits[block.text.texts[opens]], numbers[1:][opens]))
        paths.append(path)
        tokens += len(block.tokens)
        words += len(block.text.words)
        document = numbers[-1]
    if not words:
        raise no_text(request.source)
    starts, preset, documents = map(np.concatenate, zip(*units, strict=True))
    sizes, settings = np.diff(starts, append=tokens), request.settings

    originals = {} if request.legacy else find_originals(map(Block.load, paths))
    copied = np.array([originals.get(number, number) for number in documents.tolist()], np.int64)
    if TRAIN in preset and TRAIN not in preset[copied == documents]:
        raise DataError(
            f"The training text of {request.source.path} is the same as its held-out text. Give "
            "each split a text of its own, or name the training file alone to have it split."
        )
    plan = plan_with_copies(sizes, preset, documents, copied, settings.seed)
    if left_out := int(np.diff(plan.starts, append=tokens)[plan.splits == LEFT_OUT].sum()):
        warn(f"Left out {left_out:,} tokens of the corpus, which are copies of held-out documents.")
    missing = [NAMES[split] for split in (VALID, TEST) if split not in preset]
    if len(missing) == 1:
        warn(f"The corpus comes without {missing[0]} text: some of its train text is used for it.")
    elif plan.cuts_a_unit and np.count_nonzero(copied == documents) > 1:
        warn(
            f"The corpus has too few {settings.split}s of a suitable size to be split by them "
            "alone: some held-out text is the end of one that is also trained on."
        )
    return _PlannedBlocks(paths, plan)


def _vocabulary(blocks: _PlannedBlocks, tokenizer: Tokenizer, size: int | None) -> Vocabulary:
    counts: Counter[str] = Counter()
    for block, splits in blocks:
        counts.update(_counts(block.types, block.tokens, block.offsets, splits))
        if len(counts) > COUNTED_TYPES:
            kept = COUNTED_TYPES // 2
            if size is None or size > kept:
                raise DataError(
                    f"The corpus has over {COUNTED_TYPES:,} distinct tokens. "
                    f"Cap the vocabulary: data.vocab_size={kept} or fewer."
                )
            counts = Counter(dict(counts.most_common(kept)))
    specials = [UNKNOWN] if tokenizer.eos == "none" else [UNKNOWN, tokenizer.eos_token]
    return Vocabulary.from_counts(counts, specials, size)


def _is_lower_case(blocks: _PlannedBlocks) -> bool:
    """Whether the corpus has small letters, and no capitals but the Penn Treebank's for numbers."""
    has_case = False
    for block, _ in blocks:
        words = " ".join(set(block.text.types) - {*NUMBER_MARKS, UNKNOWN, EOS})
        if words != words.lower():
            return False
        has_case |= words.islower()
    return has_case


def _counts(
    types: list[str], text: NDArray[Any], offsets: NDArray[np.int64], splits: NDArray[np.int8]
) -> dict[str, int]:
    """How often each type occurs in the training sentences, given each one's offset and split."""
    trained = text[np.repeat(splits == TRAIN, np.diff(offsets))]
    counts = np.bincount(trained, minlength=len(types)).tolist()
    return {token: count for token, count in zip(types, counts, strict=True) if count}


def _held_out_documents(blocks: _PlannedBlocks) -> list[Document]:
    """The validation text and then the test text, up to `HELD_OUT_TOKENS` words of each."""
    by_split: dict[int, list[tuple[tuple[DocumentInfo, int], Sentence]]] = {VALID: [], TEST: []}
    words = dict.fromkeys(by_split, 0)
    passed = 0
    for block, splits in blocks:
        for split, sentences in by_split.items():
            for index in np.flatnonzero(splits == split).tolist():
                if words[split] >= HELD_OUT_TOKENS:
                    break
                sentence = block.text.sentence(index)
                info = block.documents[block.text.texts[index]]
                skipped = passed + index - len(sentences)  # the same for consecutive sentences
                sentences.append(((info, skipped), sentence))
                words[split] += len(sentence.words)
        passed += len(splits)
    documents = (
        Document(tuple(s for _, s in stretch if s.words), info.topic, info.name)
        for sentences in by_split.values()
        for (info, _), stretch in groupby(sentences, itemgetter(0))
    )
    return [document for document in documents if document.sentences]


def _check_lengths(writers: Sequence[SplitWriter], source: Source) -> None:
    sizes = [int(writer.counts.sum()) for writer in writers]
    if any(sizes[split] < fewest for split, fewest in _FEWEST_TOKENS.items()):
        cause, cure = "is too short", "Use a longer text, of many thousands of words."
        if sum(sizes) >= _AMPLE_TOKENS and all(part.split is None for part in source.parts):
            cause = "has too few sentence ends to be split at"
            cure = "Break it into lines, and keep their ends: data.lines=paragraphs"
        raise DataError(
            f"{source.path} {cause}: it gives {sizes[TRAIN]:,} tokens to train on, "
            f"{sizes[VALID]:,} to validate on and {sizes[TEST]:,} to test on. {cure}"
        )
