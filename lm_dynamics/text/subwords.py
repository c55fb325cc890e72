"""Reading text with a tokeniser of the `tokenizers` library, which cuts words into subwords."""

import json
import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

from lm_dynamics.core.errors import CheckpointError, missing_extra
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.tokenizer import Level, Tokenizer, one_text
from lm_dynamics.text.vocabulary import Vocabulary

# Many tokenisers put a space before any text. So a fragment is encoded after one of these
# characters, whichever first stays apart from it, and that character's tokens are dropped.
_LEADS = ("\n", "0", "")
NO_BREAK = "\u00a0\u2007\u202f"
"""The spaces that lie inside a word, as in a long number."""
RUNS = re.compile(" ?[^ ]+")
"""What lies between two spaces, with the first of them."""
_SPACE = re.compile(rf"[^\S{NO_BREAK}]")
# How SentencePiece spells a space, and byte-level BPE a space, a tab and the two line endings.
_SPACE_MARKS = str.maketrans("\u2581\u0120\u0109\u010a\u010d", "  \t\n\r")


@dataclass(frozen=True, repr=False)
class SubwordTokenizer(Tokenizer):
    """Text is cut into words as for any model, and each subword goes to the word where it starts.

    A space belongs to the token after it. A word that lies wholly inside an earlier word's token,
    as the quotation mark in GPT-2's `,"` does, has no tokens of its own.
    """

    level: Level = "subword"
    definition: str = ""
    """The text of its tokenizer.json."""
    end_token: str | None = None
    """What a recurrent model reads where `eos` says, if that is not a newline."""

    @classmethod
    def from_json(cls, definition: str, start_token: str | None) -> Self:
        """Padding, truncation and dropout are settings of training, and are turned off."""
        backend = _backend(definition)
        backend.no_padding()
        backend.no_truncation()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        return cls(definition=backend.to_str(), start_token=start_token)

    def __repr__(self) -> str:
        return f"SubwordTokenizer(start_token={self.start_token!r})"

    def vocabulary(self, size: int | None = None) -> Vocabulary:
        """Of a model that embeds `size` tokens, or all. Unused rows get placeholder names."""
        size = size or max(self._bare.get_vocab().values()) + 1
        needed = max(self._bare.get_vocab(with_added_tokens=False).values(), default=0) + 1
        if needed > size:
            raise CheckpointError(
                f"the tokenizer has {needed:,} tokens, but the model embeds only {size:,}.\n"
                "Pass the tokenizer that this model was trained with: vocab=PATH"
            )
        tokens = [self._bare.id_to_token(i) or f"<unused {i}>" for i in range(size)]
        model = json.loads(self.definition)["model"]
        unknown = model.get("unk_token") if model.get("unk_id") is None else tokens[model["unk_id"]]
        vocabulary = Vocabulary(tokens, unknown)
        added = self._bare.get_added_tokens_decoder()
        vocabulary.special_ids |= {i for i, token in added.items() if token.special and i < size}
        return vocabulary

    def for_vocabulary(self, vocabulary: Vocabulary | None) -> Self:
        return self

    def tokenize(self, text: str) -> list[str]:
        """The tokeniser's own tokens for the text as it is, with any that it adds, such as BOS."""
        return list(map(self._whole.id_to_token, self._whole.encode(one_text(text)).ids))

    def detokenize(self, tokens: list[str]) -> str:
        ids = [i for token in tokens if (i := self._bare.token_to_id(token)) is not None]
        return self._bare.decode(ids, skip_special_tokens=False)

    def readable(self, tokens: list[str]) -> list[str]:
        """The text that each token adds. A character in several tokens goes to the last of them."""
        pieces, shown = [], 0
        for end in range(1, len(tokens) + 1):
            pieces.append(self.detokenize(tokens[:end]).rstrip("\ufffd")[shown:])
            shown += len(pieces[-1])
        return pieces

    def spell(self, sentence: Sentence, spaced: bool = False) -> list[list[str]]:
        written = spaced_words(sentence, spaced)
        ends = list(accumulate(map(len, written)))
        spelled: list[list[str]] = [[] for _ in written]
        for token, start in self.located("".join(written), _LEADS):
            spelled[min(bisect_right(ends, start), len(ends) - 1)].append(token)
        return spelled

    def spell_word(self, word: str) -> list[str]:
        """As it is read after a space."""
        return self.fragment_tokens(" " + word)

    def fragment_tokens(self, fragment: str) -> list[str]:
        """Of a part of a text, with no space put before it."""
        return [token for token, _ in self.located(fragment, _LEADS)]

    @cached_property
    def stops_at_spaces(self) -> bool:
        """Whether no token goes on from one word into the space before the next."""
        tokens = (token.translate(_SPACE_MARKS) for token in self._bare.get_vocab())
        return not any(" " in token.lstrip() for token in tokens)

    def spaced_after(self, sentence: Sentence | None) -> bool:
        """Whether the next sentence is read with a space before it. None stands for no text.

        A tokeniser such as Llama's puts one before a text, and so also after an end token.
        """
        if sentence is None or (self.end_token is not None and self.ending(sentence)):
            return self._adds_space
        return not self.ending(sentence) and (sentence.ends_paragraph or any(sentence.spaces[-1:]))

    @cached_property
    def _adds_space(self) -> bool:
        return [token for token, _ in self.located("a")] == self.spell_word("a")

    @cached_property
    def spaced_ids(self) -> tuple[list[int], list[int]] | None:
        """The subwords that start with a space, and the other tokens that start with white space.

        None if no token holds the space before a word.
        """
        ids = list(self._bare.get_vocab().values())
        word = self._bare.encode("a", add_special_tokens=False).ids
        if self._bare.decoder is None:
            texts = [self._bare.id_to_token(i).translate(_SPACE_MARKS) for i in ids]
        else:  # after a word, since a decoder may drop the space that starts a text
            rows = [word, *([*word, i] for i in ids)]
            alone, *texts = self._bare.decode_batch(rows, skip_special_tokens=False)
            texts = [text.removeprefix(alone) for text in texts]
        starts = {i: text[0] for i, text in zip(ids, texts, strict=True) if _SPACE.match(text)}
        if not any(self._bare.token_to_id(token) in starts for token in self.spell_word("a")):
            return None
        starts.pop(self._bare.token_to_id(self.end_token or ""), None)  # it always ends a word
        added = self._bare.get_added_tokens_decoder()
        spaced = {i for i, start in starts.items() if start == " " and i not in added}
        return sorted(spaced), sorted(starts.keys() - spaced)

    def ending(self, sentence: Sentence) -> list[str]:
        if not super().ending(sentence):
            return []
        return list(self.newline) if self.end_token is None else [self.end_token]

    @cached_property
    def newline(self) -> list[str]:
        """Its tokens, or none if the tokeniser drops a newline or reads it as something else."""
        tokens = self.fragment_tokens("\n")
        return tokens if "\n" in self.detokenize(tokens) else []

    def located(self, text: str, leads: tuple[str, ...] = ("",)) -> list[tuple[str, int]]:
        """Each token with the offset at which it starts. A fragment of a text needs `leads`."""
        for lead in leads:
            encoded = self._bare.encode(lead + text, add_special_tokens=False)
            offsets = encoded.offsets  # each use builds the list again
            if not any(start < len(lead) < end for start, end in offsets):
                break
        return [
            (self._bare.id_to_token(i), start - len(lead))
            for i, (start, end) in zip(encoded.ids, offsets, strict=True)
            if end > len(lead) or not lead
        ]

    @cached_property
    def _whole(self) -> Any:
        return _backend(self.definition)

    @cached_property
    def _bare(self) -> Any:
        """Without the post-processor, which may move a token's offset past its space."""
        return _backend(json.dumps(json.loads(self.definition) | {"post_processor": None}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def spaced_words(sentence: Sentence, spaced: bool) -> list[str]:
    """Each word with the space before it, if any. `spaced` says that the first has one."""
    gaps = zip((spaced, *sentence.spaces), sentence.words, strict=False)
    return [" " + word if gap else word for gap, word in gaps]


def _backend(definition: str) -> Any:
    with missing_extra("hf", "A subword tokenizer"):
        import tokenizers
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(
            f"the tokenizer cannot be read ({error}).\n"
            "Pass the tokenizer.json that was saved with the model."
        ) from error
