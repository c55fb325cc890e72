"""The subwords of a model that is trained here: a BPE learned from its text, or a published one.

A corpus is normalised as it is read, and may come tokenised. A learned tokeniser holds the same
conventions, so that its model reads raw text as it read that corpus, here and in `transformers`.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from lm_dynamics.core.errors import missing_extra
from lm_dynamics.text import cutting
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.subwords import RUNS, SubwordTokenizer, spaced_words
from lm_dynamics.text.tokenizer import Ending, Tokenizer
from lm_dynamics.text.vocabulary import UNKNOWN

_MOST_TOKENS, _SENTENCES_AT_ONCE = 1_000_000, 50_000
# No token of raw text mixes letters, digits and marks, and a space goes with what follows it.
_RAW_PIECE = r"[ ']?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s"
_SPACED_UNKNOWN = "\u0120" + UNKNOWN


def library() -> Any:
    with missing_extra("hf", "A subword tokenizer"):
        import tokenizers
    return tokenizers


def learn_bpe(
    sentences: Iterable[Sentence], words: Tokenizer, size: int | None
) -> SubwordTokenizer:
    """A byte-level BPE, with the conventions of the word tokeniser."""
    lib = library()
    steps, backend = lib.pre_tokenizers, lib.Tokenizer(lib.models.BPE())
    if is_spaced := words.spaces == "between_words":
        normalizer, cut = cutting_steps(words.style, words.lowercase)
    else:
        normalizer = _normalizer({}, words.lowercase)
        cut = steps.Split(lib.Regex(_RAW_PIECE), "isolated")
    cutter = steps.Sequence([cut, steps.ByteLevel(add_prefix_space=is_spaced, use_regex=False)])
    trainer = lib.trainers.BpeTrainer(
        vocab_size=min(size or _MOST_TOKENS, _MOST_TOKENS),
        min_frequency=2,
        initial_alphabet=steps.ByteLevel.alphabet(),
        show_progress=False,
    )
    # Cutting is most of the work, so each run is cut once and its pieces are then repeated.
    pieces = (
        f"{piece} " * count
        for runs in _runs(sentences)
        for run, count in runs.items()
        for piece, _ in cutter.pre_tokenize_str(normalizer.normalize_str(run))
    )
    backend.pre_tokenizer = steps.WhitespaceSplit()
    backend.train_from_iterator(pieces, trainer)
    backend.normalizer, backend.pre_tokenizer = normalizer, cutter
    backend.decoder = lib.decoders.ByteLevel()
    if backend.token_to_id(_SPACED_UNKNOWN) is not None:  # the corpus's own, for its rare words
        backend.model.unk_token = _SPACED_UNKNOWN
    tokenizer = for_training(backend.to_str(), words.eos)
    return replace(tokenizer, lowercase=words.lowercase, spaces=words.spaces)


def _runs(sentences: Iterable[Sentence]) -> Iterator[Counter[str]]:
    """How often each run between spaces occurs, for some thousands of sentences at a time."""
    runs, spaced = Counter[str](), False
    for number, sentence in enumerate(sentences, 1):
        runs.update(RUNS.findall("".join(spaced_words(sentence, spaced))))
        runs["\n"] += sentence.ends_paragraph
        spaced = any(sentence.spaces[-1:])
        if number % _SENTENCES_AT_ONCE == 0:
            yield runs
            runs = Counter()
    yield runs


def cutting_steps(style: cutting.Style, lowercase: bool) -> tuple[Any, Any]:
    """A normalizer and a pre-tokenizer that cut as `cutting.cut` does, and keep each newline."""
    lib, respelled = library(), dict[str, str]()
    for (known, written), spelling in cutting.SPELLINGS.items():
        if known == style:
            mark = f"[{written[0]}]"
            respelled[f"(?<!{mark}){mark}{{{len(written)}}}(?!{mark})"] = spelling
    if style == "wikitext":
        respelled[r"(?<=\w)-(?=\w)"] = cutting.WIKITEXT_JOINTS["-"]
        respelled |= {rf"(?<=\d)[{m}](?=\d)": cutting.WIKITEXT_JOINTS[m] for m in ".,"}
    split = lib.pre_tokenizers.Split
    # The joints are those of compounds alone, which start and end with a letter or a digit.
    joints = rf"(?i)(?<!^@)(?<!^@.)(?=.*\w$)(?<=.)(?:{cutting.JOINTS[style].pattern})"
    steps = [
        split(lib.Regex(r"[^\S\n]+"), "removed"),
        split(lib.Regex(f"(?x){cutting.WORD.pattern}"), "isolated"),
        split(lib.Regex(joints), "isolated"),
    ]
    return _normalizer(respelled, lowercase), lib.pre_tokenizers.Sequence(steps)


def _normalizer(respelled: dict[str, str], lowercase: bool) -> Any:
    """As `cutting.normalise`, and then with these patterns replaced."""
    lib, folded = library(), cutting.FOLDED
    marks = {"".join(k for k in folded if folded[k] == new): new for new in folded.values()}
    replaced = {f"[{old}]": new for old, new in marks.items()} | respelled
    steps = [lib.normalizers.Replace(lib.Regex(old), new) for old, new in replaced.items()]
    cased = [lib.normalizers.Lowercase()] * lowercase
    return lib.normalizers.Sequence([*steps, lib.normalizers.NFC(), *cased])


def for_training(definition: str, eos: Ending, end: str | None = None) -> SubwordTokenizer:
    """It ends paragraphs with a newline or, if it has none, with `end`.

    Training reads nothing before a text, so the tokeniser must not put a token there either.
    """
    bare = json.dumps(json.loads(definition) | {"post_processor": None})
    tokenizer = SubwordTokenizer(definition=bare, eos=eos)
    if len(newline := tokenizer.newline) == 1:
        end = newline[0]
    return tokenizer if len(newline) > 1 else replace(tokenizer, end_token=end)
