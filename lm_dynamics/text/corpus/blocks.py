"""The first pass over a corpus, which tokenises batches of text in parallel and saves each."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, islice
from operator import call
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.layout import TextLayout
from lm_dynamics.text.reading import DocumentInfo, Piece, segment_pieces
from lm_dynamics.text.sentences import Segmented
from lm_dynamics.text.subwords import RUNS, SubwordTokenizer, spaced_words
from lm_dynamics.text.tokenizer import Tokenizer

BATCH_CHARACTERS = 2_000_000
BATCHES_WORTH_WORKERS = 8
MOST_WORKERS = 12
"""The one process that reads the text cannot keep more workers than this busy."""

# The work of a character of wiki markup, and of starting a piece, in characters of plain text.
_MARKUP_COST = 10
_PIECE_COST = 100


@dataclass(frozen=True)
class Block:
    """A tokenised batch of text. It numbers its own tokens, since no vocabulary exists yet."""

    text: Segmented
    documents: list[DocumentInfo]  # one for each piece
    types: list[str]
    tokens: NDArray[np.integer]  # (tokens,) into types
    offsets: NDArray[np.int64]  # (sentences + 1,) into tokens
    places: NDArray[np.int64]  # the offsets by which the splits are chosen: for subwords, in words

    @property
    def document_numbers(self) -> NDArray[np.int64]:
        """The number of each sentence's document."""
        return np.array([document.number for document in self.documents], np.int64)[self.text.texts]

    @staticmethod
    def load(path: Path) -> "Block":
        return pickle.loads(path.read_bytes())  # which this preparation wrote


def write_blocks(
    pieces: Iterable[Piece], tokenizer: Tokenizer, layout: TextLayout, folder: Path
) -> Iterator[Path]:
    """Write the text as blocks, and yield their paths in order as they are finished."""
    batches = _batches(pieces)
    first = list(islice(batches, BATCHES_WORTH_WORKERS))
    jobs = (
        partial(_write_block, batch, tokenizer, layout, folder / f"{number}.block")
        for number, batch in enumerate(chain(first, batches))
    )
    return _in_workers(jobs) if len(first) == BATCHES_WORTH_WORKERS else map(call, jobs)


def respell_blocks(paths: list[Path], tokenizer: SubwordTokenizer, layout: TextLayout) -> None:
    """Write blocks of words again in subwords."""
    jobs = (partial(_respell_block, path, tokenizer, layout) for path in paths)
    list(_in_workers(jobs) if len(paths) >= BATCHES_WORTH_WORKERS else map(call, jobs))


def _respell_block(path: Path, tokenizer: SubwordTokenizer, layout: TextLayout) -> Path:
    block = Block.load(path)
    types, tokens, offsets = _spelled_in_subwords(block.text, tokenizer, layout)
    path.write_bytes(pickle.dumps(replace(block, types=types, tokens=tokens, offsets=offsets)))
    return path


def _write_block(pieces: list[Piece], tokenizer: Tokenizer, layout: TextLayout, path: Path) -> Path:
    text = segment_pieces(pieces, tokenizer.style, layout, tokenizer.lossless)
    if isinstance(tokenizer, SubwordTokenizer):
        spelled = _spelled_in_subwords(text, tokenizer, layout)
    else:
        spelled = _spelled(text, tokenizer)
    block = Block(text, [piece.document for piece in pieces], *spelled, places=spelled[-1])
    path.write_bytes(pickle.dumps(block))
    return path


def _spelled(
    text: Segmented, tokenizer: Tokenizer
) -> tuple[list[str], NDArray[np.integer], NDArray[np.int64]]:
    """`Tokenizer.tokens` for every sentence at once: the types, tokens and offsets of a `Block`."""
    spellings = [[*tokenizer.spell_word(word), " "] for word in text.types]
    flat = list(chain.from_iterable(spellings))
    ids = {token: i for i, token in enumerate(dict.fromkeys([tokenizer.eos_token, *flat]))}
    table = np.fromiter(map(ids.__getitem__, flat), np.min_scalar_type(len(ids)), len(flat))
    lengths = np.fromiter(map(len, spellings), np.int64, len(spellings))

    # Each word takes its spelling from the table, with or without the space at its end.
    counts = lengths[text.words] - 1 + _spaces_read(text, tokenizer)
    word_offsets = np.concatenate([[0], np.cumsum(counts)])
    shifts = (np.cumsum(lengths) - lengths)[text.words] - word_offsets[:-1]
    tokens = table[np.repeat(shifts, counts) + np.arange(word_offsets[-1])]

    ended = text.ends_paragraph & (tokenizer.eos == "paragraph") | (tokenizer.eos == "sentence")
    offsets = word_offsets[text.offsets]
    tokens = np.insert(tokens, offsets[1:][ended], ids[tokenizer.eos_token])
    offsets[1:] += np.cumsum(ended)
    return list(ids), tokens, offsets


def _spelled_in_subwords(
    text: Segmented, tokenizer: SubwordTokenizer, layout: TextLayout
) -> tuple[list[str], NDArray[np.integer], NDArray[np.int64]]:
    """A word's subwords depend on what is beside it, as far as the spaces if no token spans one."""
    ids: dict[str, int] = {}

    def numbered(spelled: Iterable[str]) -> list[int]:
        return [ids.setdefault(token, len(ids)) for token in spelled]

    @lru_cache(maxsize=100_000)
    def encoded(fragment: str) -> list[int]:
        return numbered(tokenizer.fragment_tokens(fragment))

    tokens, offsets, spaced = list[int](), [0], tokenizer.spaced_after(None) and layout.first_space
    for sentence in text.sentences():
        ending = tokenizer.ending(sentence)
        written = "".join(spaced_words(sentence, spaced))
        for fragment in RUNS.findall(written) if tokenizer.stops_at_spaces else [written]:
            tokens += encoded(fragment)
        tokens += numbered(ending)
        offsets.append(len(tokens))
        spaced = tokenizer.spaced_after(sentence) and (layout.first_space or not ending)
    return list(ids), np.array(tokens, np.int32), np.array(offsets, np.int64)


def _spaces_read(text: Segmented, tokenizer: Tokenizer) -> NDArray[np.bool_]:
    if tokenizer.level == "word" or tokenizer.spaces == "none":
        return np.zeros_like(text.spaces)
    spaces = text.spaces | (tokenizer.spaces == "between_words")
    if tokenizer.eos == "none":
        spaces[text.offsets[1:][text.ends_paragraph & (np.diff(text.offsets) > 0)] - 1] = True
    return spaces


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Batches of about equal work. They do not depend on the number of cores."""
    batch, work = [], 0
    for piece in pieces:
        batch.append(piece)
        work += _PIECE_COST + len(piece.text) * (_MARKUP_COST if piece.markup else 1)
        if work >= BATCH_CHARACTERS:
            yield batch
            batch, work = [], 0
    if batch:
        yield batch


def _in_workers(jobs: Iterable[Callable[[], Path]]) -> Iterator[Path]:
    # Unlike multiprocessing's, loky's workers do not run the user's script again.
    from joblib.externals import loky

    workers = min(loky.cpu_count(), MOST_WORKERS)
    if workers == 1:
        yield from map(call, jobs)
        return
    running: deque[Future[Path]] = deque()
    pool = loky.ProcessPoolExecutor(workers)
    try:
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    except BrokenExecutor:
        raise DataError(
            "A process that was tokenising the corpus was killed, probably for lack of memory. "
            "Use fewer of them: set LOKY_MAX_CPU_COUNT=2 in the environment."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)
