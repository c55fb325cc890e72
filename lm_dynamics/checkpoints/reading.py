"""One way to read a vocabulary, with what its format says besides the tokens."""

from collections.abc import Iterable


class Reading(list[str]):
    """Tokens in order of their ids."""

    def __init__(
        self,
        tokens: Iterable[str],
        *,
        unknown: str | None = None,
        assumption: str = "",
        ranked: bool = False,
        limit: int | None = None,
    ) -> None:
        super().__init__(tokens)
        self.unknown = unknown
        self.assumption = assumption  # a warning, if this reading is the one used
        self.ranked = ranked  # Keras ranks every word that it saw, though a model may embed fewer
        self.limit = limit  # Keras's `num_words`: ids from here on are never given out

    def resized(self, size: int) -> "Reading | None":
        """The tokens of a model that embeds `size`, if this format lets the two sizes differ."""
        if self.limit and size in (self.limit, self.limit + 1):
            spare = [f"<unused {i}>" for i in range(len(self), size)]
            return Reading([*self[:size], *spare], unknown=self.unknown)
        if self.ranked and not self.limit and size < len(self):
            assumption = (
                f"the vocabulary has ids up to {len(self) - 1:,} and the model embeds {size:,} "
                f"tokens, so ids from {size:,} on were dropped, as Keras's num_words drops them. "
                "If the model was not trained so, this is not its vocabulary: pass vocab=PATH."
            )
            return Reading(self[:size], unknown=self.unknown, assumption=assumption)
        return None
