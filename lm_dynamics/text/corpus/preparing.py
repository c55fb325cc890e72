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
from lm_dynamics.text import bpe
from lm_dynamics.text.corpus.blocks import Block, respell_blocks, write_blocks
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
from lm_dynamics.text.layout import TextLayout, warn_if_unspaced
from lm_dynamics.text.reading import DocumentInfo, Reader, no_text
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.sources import TEST, TRAIN, VALID, Source, find_source
from lm_dynamics.text.subwords import SubwordTokenizer
from lm_dynamics.text.tokenizer import NUMBER_MARKS, Level, Tokenizer
from lm_dynamics.text.vocabulary import EOS, UNKNOWN, Vocabulary

_VERSION = 8
"""Raise this whenever the same text and settings would give other files."""

_DESCRIPTION = "corpus.json"
_PLACES = {"path", "tokenizer"}  # the settings that say where something lies, and not what it is
_TOKEN_COUNTS = "token_counts.npy"

COUNTED_TYPES = 2_000_000
"""The most distinct tokens that are held in memory while the vocabulary is counted."""

_LISTED_WORDS = 200_000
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
    have no space before a text and decide the splits. With 2, lines without spaces are also joined,
    and every token is normalised."""

    @property
    def key(self) -> dict[str, Any]:
        """All that the prepared files depend on."""
        vocabulary = self.vocabulary
        return {
            "version": _VERSION,
            "content": self.source.digest(),
            "settings": self.settings.model_dump(exclude=_PLACES),
            "level": self.level,
            "legacy": self.legacy,
            "vocabulary": vocabulary and fingerprint([vocabulary.tokens, vocabulary.unknown]),
            "tokenizer": self.tokenizer and self.tokenizer.stored(),
        }

    def own_tokenizer(self, level: Level, layout: TextLayout) -> Tokenizer:
        """It gives raw text the same conventions as this corpus."""
        settings = self.settings
        return Tokenizer(
            level=level,
            lowercase=settings.lowercase,
            spaces=settings.spaces or ("between_words" if layout.tokenized else "original"),
            eos=settings.eos or ("sentence" if layout.lines == "sentences" else "paragraph"),
            style=layout.style,
        )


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
        return self.settings.model_dump(exclude=_PLACES)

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
    if level == "subword" and vocabulary is None:
        request = _with_subwords(request)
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


def _with_subwords(request: CorpusRequest) -> CorpusRequest:
    """For a new model: with the published tokeniser that it was given, or else a learned one."""
    layout = Reader(request.source, request.settings).layout
    words, published = request.own_tokenizer("word", layout), request.tokenizer
    if isinstance(published, SubwordTokenizer):
        tokenizer = bpe.for_training(published.definition, words.eos, published.end_token)
        if layout.tokenized:
            warn(
                "The corpus is already tokenised, and data.tokenizer reads any text as written, so "
                "give this model text with the corpus's spacing. Without data.tokenizer, a BPE is "
                "learned that gives raw text that spacing itself."
            )
    else:
        bpe.library()
        with collected_warnings():
            folder = cached_folder("tokenizers", request.key, lambda new: _learn(request, new))
        tokenizer = SubwordTokenizer(**json.loads((folder / _DESCRIPTION).read_bytes()))
    return replace(request, vocabulary=tokenizer.vocabulary(), tokenizer=tokenizer)


def _learn(request: CorpusRequest, folder: Path) -> None:
    logger.info("Learning subwords from %s (later runs reuse the result).", request.source.path)
    reader = Reader(request.source, request.settings)
    words = request.own_tokenizer("word", reader.layout)
    with TemporaryDirectory(dir=folder) as scratch:
        written = write_blocks(reader.pieces(), words, reader.layout, Path(scratch))
        blocks = _planned(written, request)
        sentences = (
            block.text.sentence(index)
            for block, splits in blocks
            for index in np.flatnonzero(splits == TRAIN).tolist()
        )
        words = replace(words, lowercase=words.lowercase or _is_lower_case(blocks))
        tokenizer = bpe.learn_bpe(sentences, words, request.settings.vocab_size)
    (folder / _DESCRIPTION).write_text(json.dumps(tokenizer.stored()), encoding="utf-8")


def _prepared(request: CorpusRequest) -> Corpus:
    vocabulary, tokenizer = request.vocabulary, request.tokenizer
    with collected_warnings():  # so that a corpus that is built here does not warn twice
        folder = cached_folder("corpora", request.key, lambda new: build_corpus(request, new))
        description = json.loads((folder / _DESCRIPTION).read_text(encoding="utf-8"))
        for message in description["warnings"]:
            warn(message)

    if vocabulary is None or tokenizer is None or tokenizer.level != "subword":
        vocabulary = Vocabulary(description["tokens"], description["unknown"])
        tokenizer = Tokenizer(**description["tokenizer"])
    return Corpus(
        **{name: Split.open(folder / name, vocabulary, description[name]) for name in NAMES},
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
            yield block, self.plan.assign(start + block.places)
            start += int(block.places[-1])


def build_corpus(request: CorpusRequest, folder: Path) -> None:
    """Fill the folder with all that a `Corpus` reads."""
    logger.info("Tokenising %s (later runs reuse the result).", request.source.path)
    settings = request.settings
    with collected_warnings() as warnings, TemporaryDirectory(dir=folder) as scratch:
        reader = Reader(request.source, settings)
        layout = reader.layout = replace(
            reader.layout, joins_unspaced=request.legacy > 1, first_space=not request.legacy
        )
        tokenizer = request.tokenizer or request.own_tokenizer(request.level, layout)
        tokenizer = tokenizer.for_vocabulary(None if request.legacy > 1 else request.vocabulary)
        # Subwords are split as words are, so that the tokeniser does not change what is held out.
        by_words = request.level == "subword" and not request.legacy
        first = request.own_tokenizer("word", layout) if by_words else tokenizer
        blocks = _planned(write_blocks(reader.pieces(), first, layout, Path(scratch)), request)
        if by_words and isinstance(tokenizer, SubwordTokenizer):
            respell_blocks(blocks.paths, tokenizer, layout)
        reader.warn_of_guesses()
        vocabulary = request.vocabulary or _vocabulary(blocks, tokenizer, settings.vocab_size)
        stored = tokenizer.stored()
        if request.tokenizer is None and _is_lower_case(blocks):
            tokenizer = replace(tokenizer, lowercase=True)  # which changes no id, nor the hash
        documents = _held_out_documents(blocks)
        word_counts = {
            tokenizer.fold(w): 0 for d in documents for s in d.sentences for w in s.words
        }
        all_counts: Counter[str] = Counter()
        writers = [SplitWriter(folder / name, vocabulary, tokenizer) for name in NAMES]
        for block, splits in blocks:
            for split, writer in enumerate(writers):
                writer.add(block, splits == split)
            trained = _counts(block.text.types, block.text.words, block.text.offsets, splits)
            for word, count in trained.items():
                all_counts[word.lower()] += count
                if (folded := tokenizer.fold(word)) in word_counts:
                    word_counts[folded] += count
            if len(all_counts) > COUNTED_TYPES:
                all_counts = Counter(dict(all_counts.most_common(COUNTED_TYPES // 2)))
    _check_lengths(writers, request.source)

    description = {"tokens": vocabulary.tokens, "unknown": vocabulary.unknown, "tokenizer": stored}
    identity = fingerprint([description, [writer.finish() for writer in writers]])
    unhashed: dict[str, object] = {"tokenizer": tokenizer.stored(), "fingerprint": identity}
    unhashed["warnings"] = warnings
    spelled = _spells_spaces(tokenizer, layout)
    unhashed |= {n: w.text_bytes if spelled else None for n, w in zip(NAMES, writers, strict=True)}
    (folder / _DESCRIPTION).write_text(json.dumps(description | unhashed), encoding="utf-8")
    np.save(folder / _TOKEN_COUNTS, writers[TRAIN].counts)
    commonest = dict(all_counts.most_common(_LISTED_WORDS))
    HeldOut(documents, word_counts, identity, settings.seed, commonest).save(folder)


def _spells_spaces(tokenizer: Tokenizer, layout: TextLayout) -> bool:
    """Whether the tokens tell where the text has its spaces."""
    if tokenizer.level == "word":
        return layout.tokenized and not tokenizer.filters
    if isinstance(tokenizer, SubwordTokenizer) and not layout.tokenized:
        return tokenizer.tokenize("a , a") != tokenizer.tokenize("a, a")  # not so for WordPiece
    return tokenizer.spaces == "original" or (layout.tokenized and tokenizer.spaces != "none")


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
