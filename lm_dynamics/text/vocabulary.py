"""The tokens that a model knows, in the order of their ids."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, repeat
from typing import Self

import numpy as np
import regex
from numpy.typing import ArrayLike, NDArray

from lm_dynamics.core.errors import DataError
from lm_dynamics.text.cutting import composed

UNKNOWN = "<unk>"
EOS = "<eos>"
SPACE_NAMES = (" ", "<space>", "<sp>")

_MARKERS = ("unk", "eos", "bos", "sos", "pad", "s", "/s", "mask", "oov")
_FASTAI_MARKERS = ("unk", "pad", "bos", "eos", "fld", "rep", "wrep", "up", "maj", "fake")
_SPECIAL = frozenset(
    [f"<{name}>" for name in _MARKERS]
    + [f"[{name}]" for name in _MARKERS]
    + [f"xx{name}" for name in _FASTAI_MARKERS]
    + ["\n"]
)


@dataclass(init=False, unsafe_hash=True)
class Vocabulary:
    """Tokens and their ids. A token that is not listed gets the id of `unknown`."""

    tokens: tuple[str, ...]
    unknown: str | None

    def __init__(self, tokens: Sequence[str], unknown: str | None = UNKNOWN) -> None:
        self.tokens = tuple(tokens)
        # Reversed, so that a token listed twice keeps its first id.
        self._ids = {token: i for i, token in reversed(list(enumerate(self.tokens)))}
        # Raw text is read with straight apostrophes, which a model may know only as curly ones.
        for token, i in list(self._ids.items()):
            self._ids.setdefault(token.replace("\u2019", "'"), i)
        # Loading turns a foreign model's "<space>" into " ". Both spellings find that token.
        if " " in self._ids:
            self._ids = dict.fromkeys(SPACE_NAMES, self._ids[" "]) | self._ids
        self.unknown = unknown if unknown in self._ids else None
        self.unknown_id = None if self.unknown is None else self._ids[self.unknown]
        special = (token == self.unknown or token.lower() in _SPECIAL for token in self.tokens)
        self.special_ids = frozenset(compress(range(len(self)), special))

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], specials: list[str], size: int | None) -> Self:
        """The special tokens, then the commonest others (ties alphabetically), `size` in all."""
        others = sorted(token for token in counts if token not in specials)
        others.sort(key=counts.__getitem__, reverse=True)
        return cls([*specials, *others][:size])

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._ids or (isinstance(token, str) and composed(token) in self._ids)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self):,} tokens, unknown={self.unknown!r})"

    def lists(self, token: str) -> bool:
        """Whether the token is listed in exactly this spelling."""
        return token in self._ids and self.tokens[self._ids[token]] == token

    @cached_property
    def run_pattern(self) -> "regex.Pattern[str] | None":
        """Splits text at white space but keeps tokens that contain some, if any token does."""
        spaced = [t for t in self.tokens if " " not in t and t == t.strip() and len(t.split()) > 1]
        pattern = r"(?:(?<!\w)\L<spaced>(?!\w)|[^\s\x1c-\x1f])+"
        return regex.compile(pattern, spaced=spaced) if spaced else None

    def find(self, tokens: Iterable[str]) -> NDArray[np.int64]:
        """The id of each token, or -1 where it is not listed."""
        tokens = list(tokens)
        ids = np.fromiter(map(self._ids.get, tokens, repeat(-1)), np.int64)
        for i in np.flatnonzero(ids < 0).tolist():
            if isinstance(tokens[i], str):
                ids[i] = self._ids.get(composed(tokens[i]), -1)
        return ids

    def encode(self, tokens: Iterable[str]) -> NDArray[np.int64]:
        tokens = list(tokens)
        ids = self.find(tokens)
        if (missing := ids < 0).any():
            if self.unknown_id is None:
                raise DataError(
                    f"{tokens[missing.argmax()]!r} is not in the vocabulary, which has no token "
                    "for unknown words. Use text that the vocabulary covers."
                )
            ids[missing] = self.unknown_id
        return ids

    def decode(self, ids: ArrayLike) -> list[str]:
        return [self.tokens[i] for i in np.asarray(ids, dtype=np.int64).tolist()]
