"""The shape of a recurrent language model."""

from dataclasses import dataclass

from lm_dynamics.models.cells import CELLS


@dataclass(frozen=True)
class Architecture:
    cell: str
    vocabulary_size: int
    embedding_size: int | None  # None: the first layer reads one-hot vectors
    widths: tuple[int, ...]
    tied: bool = False
    projection_size: int | None = None  # a linear map between the top layer and the decoder
    decoder: bool = True

    @property
    def input_sizes(self) -> tuple[int, ...]:
        return (self.embedding_size or self.vocabulary_size, *self.widths[:-1])

    @property
    def feature_size(self) -> int:
        """The width of what the decoder reads."""
        return self.projection_size or self.widths[-1]

    @property
    def parameters(self) -> int:
        """Worked out, since a model that is too big must not be built to find out."""
        layers = zip(self.input_sizes, self.widths, strict=True)
        cells = len(CELLS[self.cell].blocks) * sum(w * (below + w + 2) for below, w in layers)
        projection = (self.projection_size or 0) * (self.widths[-1] + 1)
        decoder = self.decoder * ((0 if self.tied else self.feature_size) + 1)
        return cells + projection + self.vocabulary_size * ((self.embedding_size or 0) + decoder)

    def describe(self) -> str:
        alike = len(set(self.widths)) == 1
        shape = (
            f"{len(self.widths)} x {self.widths[0]}" if alike else "-".join(map(str, self.widths))
        )
        parts = [
            f"{shape} {self.cell.upper().replace('_', '-')}",
            f"{self.vocabulary_size:,} tokens",
            f"embedding {self.embedding_size}" if self.embedding_size else "one-hot input",
        ]
        if self.projection_size:
            parts.append(f"projection to {self.projection_size}")
        parts.append("no decoder" if not self.decoder else "tied" if self.tied else "untied")
        return ", ".join(parts)
