"""Finding what lies below and above the recurrent layers: embedding, projection and decoder."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from torch import Tensor

from lm_dynamics.checkpoints.inventory import Inventory, is_under, join, leaf, listed, parent
from lm_dynamics.checkpoints.recurrent import Stack
from lm_dynamics.checkpoints.selection import same_values
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.errors import CheckpointError

MAX_MATRICES = 10  # more than this cannot all be used, and the rest are refused by name
_INPUT_NAME = re.compile(r"emb|enc|lookup|lut|wte|input", re.IGNORECASE)
_OUTPUT_NAME = re.compile(
    r"dec|out|head|fc|linear|logit|softmax|classif|proj|h2o|generator", re.IGNORECASE
)


@dataclass(frozen=True)
class Ends:
    """Tensor names. A decoder that is the embedding is tied to it."""

    embedding: str | None
    projection: str | None
    decoder: str | None

    @property
    def names(self) -> set[str]:
        return {name for name in (self.embedding, self.projection, self.decoder) if name}


def find_ends(
    found: Inventory, stack: Stack, settings: LoadSettings
) -> tuple[Ends, dict[str, str], list[str]]:
    """The reading that explains the most weights, its biases by part, and what it assumes.

    `found` is without the recurrent layers.
    """
    matrices = _candidates(found)
    readings = [e for e in _readings(matrices, stack) if _obeys(e, found, settings)]
    if not readings:
        shapes = listed((f"{name} {tuple(m.shape)}" for name, m in matrices.items()), 8)
        raise CheckpointError(
            f"load.embedding={settings.embedding} and load.decoder={settings.decoder} do not fit "
            f"layers that read {stack.layers[0].input_size} and give {stack.layers[-1].width} "
            f"values.\nChoose among: {shapes}"
        )
    ranks = {ends: _rank(ends, found) for ends in readings}
    highest = max(ranks.values())
    best, *equals = [ends for ends in readings if ranks[ends] == highest]
    assumptions = []
    if any(not _same_reading(best, other, found) for other in equals):
        assumptions.append(
            "shapes and names do not tell the embedding from the decoder. Confirm or swap: "
            f"load.embedding={best.embedding or 'none'} load.decoder={best.decoder or 'none'}."
        )
    if best.projection and settings.decoder is None:
        assumptions.append(
            f"{best.projection} was taken to feed the decoder with no activation between them. "
            f"Confirm that with load.decoder={best.decoder}."
        )
    return best, _biases(best, found), assumptions


def _candidates(found: Inventory) -> dict[str, Tensor]:
    """Trained matrices before buffers, and no more than can be tried in every role."""
    names = [name for name, tensor in found.tensors.items() if tensor.ndim == 2]
    names.sort(key=lambda name: name in found.buffers)
    return {name: found.tensors[name] for name in names[:MAX_MATRICES]}


def _readings(matrices: dict[str, Tensor], stack: Stack) -> Iterator[Ends]:
    inputs, top = stack.layers[0].input_size, stack.layers[-1].width
    embeddings = [name for name, matrix in matrices.items() if matrix.shape[1] == inputs]
    projections = [name for name, matrix in matrices.items() if matrix.shape[1] == top]
    for embedding, projection in product([*embeddings, None], [None, *projections]):
        size = len(matrices[embedding]) if embedding else inputs
        features = len(matrices[projection]) if projection else top
        if projection is None:
            yield Ends(embedding, None, None)
        elif projection == embedding:
            continue
        for decoder, matrix in matrices.items():
            if matrix.shape == (size, features) and decoder != projection:
                yield Ends(embedding, projection, decoder)


def _obeys(ends: Ends, found: Inventory, settings: LoadSettings) -> bool:
    def fits(name: str | None, wish: str | None) -> bool:
        if wish is None or name is None:
            return wish in (None, "none")
        return is_under(name, wish)

    if settings.decoder == "tied":
        tied = ends.decoder is not None and ends.decoder == ends.embedding
        return tied and fits(ends.embedding, settings.embedding)
    # A matrix that only ever served as an nn.Linear is no embedding, whatever its shape.
    kind = found.modules.get(parent(ends.embedding or ""), "")
    if kind.endswith(".Linear") and ends.embedding and settings.embedding is None:
        return False
    return fits(ends.embedding, settings.embedding) and fits(ends.decoder, settings.decoder)


def _rank(ends: Ends, found: Inventory) -> tuple[int, ...]:
    """Larger is better: tensors explained, then the signs of each matrix's role."""
    biases = _biases(ends, found)
    explained = ends.names | set(biases.values())
    shared = ends.decoder is not None and ends.decoder == ends.embedding
    # One matrix alone is an embedding with no decoder, unless something says that it is tied.
    said = any(v is True for key in ("tied", "tie_weights") for v in found.named(key))
    tying = 0 if not shared else 1 if said else -1
    return (
        len(explained - found.buffers),
        tying,
        _input_signs(ends.embedding, found) - _input_signs(None if shared else ends.decoder, found),
        len(explained),
        "proj" in (ends.projection or "").lower(),
    )


def _input_signs(name: str | None, found: Inventory) -> int:
    if name is None:
        return 0
    role = leaf(name.removesuffix(".weight"))
    is_embedding = found.modules.get(parent(name), "").endswith("Embedding")
    return 4 * is_embedding + bool(_INPUT_NAME.search(role)) - bool(_OUTPUT_NAME.search(role))


def _biases(ends: Ends, found: Inventory) -> dict[str, str]:
    biases = {}
    for part, name in (("projection", ends.projection), ("decoder", ends.decoder)):
        if name is None:
            continue
        rows = (len(found.tensors[name]),)
        fitting = [n for n, tensor in found.tensors.items() if tensor.shape == rows]
        # A tied matrix is saved under two names, and its bias is beside only one of them.
        copies = [n for n, t in found.tensors.items() if same_values(t, found.tensors[name])]
        beside = [join(parent(n), leaf(n).replace("weight", "bias")) for n in [name, *copies]]
        # A decoder written as `F.linear(h, embedding.weight, self.bias)` has its bias elsewhere.
        loose = [n for n in fitting if _is_loose_bias(n, found) and part == "decoder"]
        if own := [n for n in beside if n in fitting]:
            biases[part] = own[0]
        elif len(loose) == 1:
            biases[part] = loose[0]
    return biases


def _is_loose_bias(name: str, found: Inventory) -> bool:
    named = re.search(r"bias|^b(_|$)|_b$", leaf(name), re.IGNORECASE)
    return bool(named) and join(parent(name), "weight") not in found.tensors


def _same_reading(a: Ends, b: Ends, found: Inventory) -> bool:
    """Whether two readings differ only in which copy of a matrix they name."""
    pairs = (a.embedding, b.embedding), (a.projection, b.projection), (a.decoder, b.decoder)
    return all(
        x == y or bool(x and y and same_values(found.tensors[x], found.tensors[y]))
        for x, y in pairs
    )
