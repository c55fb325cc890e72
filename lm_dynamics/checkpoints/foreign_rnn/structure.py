"""Reading weights as an embedding, recurrent layers and a decoder, with none left unexplained."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor

from lm_dynamics.checkpoints.foreign_rnn.gates import find_by_gate
from lm_dynamics.checkpoints.foreign_rnn.inventory import (
    Inventory,
    is_under,
    join,
    leaf,
    parent,
    same_values,
    select_model,
)
from lm_dynamics.checkpoints.foreign_rnn.layers import Layer, find_stacked, make_stack
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.text.files import listed

# Of torch.nn's modules without weights, these change the numbers that pass through them.
_ACTIVE = ("activation.", "normalization.", "batchnorm.", "instancenorm.", "pooling.")

_ONLY = "Only left-to-right LSTMs, GRUs and plain RNNs can be analysed."
_ATTENTION = re.compile(r"attn|attention|in_proj_weight|transformer|\b[qkv]_proj", re.IGNORECASE)
_BACKWARD_PART = re.compile(r"_reverse$|(^|[._])(backward|bwd)[._].*weight_hh", re.IGNORECASE)
_QRNN = re.compile(r"rnns\.\d+\.(layers\.\d+\.)?linear\.weight|qrnn", re.IGNORECASE)

MAX_MATRICES = 10  # more than this cannot all be used, and the rest are refused by name
_INPUT_NAME = re.compile(r"emb|enc|lookup|lut|wte|input", re.IGNORECASE)
_OUTPUT_NAME = re.compile(r"(?i)dec|out|head|fc|linear|logit|softmax|classif|proj|h2o|generator")
_BIAS_NAME = re.compile(r"bias|^b(_|$)|_b$", re.IGNORECASE)


@dataclass(frozen=True)
class Structure:
    layers: list[Layer]
    form: dict[str, Any]  # the fields of an `Architecture` that say what kind of cell they are
    ends: dict[str, Tensor]  # the embedding, projection and decoder, as our network names them
    sources: dict[str, Tensor]  # all its tensors, under their own names
    assumptions: list[str]  # each with the override that settles it
    doubts: Sequence[str] = ()  # buffers and weightless modules, which may or may not take part
    masks_zero: bool = False  # whether their model skips the token with id 0

    @cached_property
    def architecture(self) -> Architecture:
        inputs = self.layers[0].input_size
        embedding, projection, decoder = (self.ends.get(f"{part}.weight") for part in Ends._fields)
        sizes = tuple(len(layer.weights.get("weight_hr", ())) for layer in self.layers)
        return Architecture(
            vocabulary_size=inputs if embedding is None else len(embedding),
            embedding_size=None if embedding is None else inputs,
            widths=tuple(layer.width for layer in self.layers),
            tied=embedding is not None and decoder is not None and same_values(embedding, decoder),
            projection_size=None if projection is None else len(projection),
            decoder=decoder is not None,
            proj_sizes=sizes if any(sizes) else (),
            **self.form,
        )

    def network(self) -> RecurrentNetwork:
        """A float32 copy on the CPU."""
        refuse_nan(self.sources)
        weights = dict(self.ends)
        for n, layer in enumerate(self.layers):
            weights |= {f"cells.{n}.rnn.{part}_l0": w for part, w in layer.weights.items()}
        return RecurrentNetwork.from_weights(self.architecture, weights)

    def refuse_unexplained(self, names: Sequence[str]) -> None:
        if names:
            raise CheckpointError(
                f"it reads as a {self.architecture.describe()}, but that leaves out "
                f"{listed(names, 6)}, so we would compute another model.\nIf those play no part in "
                f"predicting the next token, say so: load.ignore=[{','.join(names[:6])}]"
            )


class Ends(NamedTuple):
    """Tensor names. A decoder that is the embedding is tied to it."""

    embedding: str | None
    projection: str | None
    decoder: str | None


def find_structure(inventory: Inventory, settings: LoadSettings) -> Structure:
    """Read the weights as an embedding, a recurrent stack and a decoder, or say why not."""
    inventory = select_model(inventory, settings)
    _refuse_other_kinds(inventory)
    assumptions: list[str] = []
    layers = find_by_gate(inventory, settings) or find_stacked(inventory, settings)
    layers, form = make_stack(layers, inventory, settings, assumptions)
    used = [name for layer in layers for name in layer.sources]
    if layers[-1].transposed:
        inventory = _with_decoder_turned(inventory, used, layers[-1].output_size)
    tensors = inventory.tensors
    places = {tensors[name].data_ptr() for name in used}  # under any of their names
    others = {name: tensor for name, tensor in tensors.items() if tensor.data_ptr() not in places}
    names = _find_ends(replace(inventory, tensors=others), layers, settings, assumptions)
    ends = {ours: tensors[theirs] for ours, theirs in names.items()}
    sources = {name: tensors[name] for name in [*used, *names.values()]}
    structure = Structure(layers, form, ends, sources, assumptions)

    unused = [n for n in tensors if n not in sources and not _is_copy(tensors[n], sources)]
    if settings.decoder == "none":
        size = structure.architecture.vocabulary_size
        unused = [name for name in unused if size not in tensors[name].shape]
    structure.refuse_unexplained([name for name in unused if name not in inventory.buffers])
    return replace(structure, doubts=unused + _active_modules(inventory, layers))


def _with_decoder_turned(inventory: Inventory, used: list[str], top: int) -> Inventory:
    """Code that writes its gates as `x @ W` writes a bare decoder that way too."""
    turned = {
        name: tensor.T
        for name, tensor in inventory.tensors.items()
        if name not in used and tensor.ndim == 2 and len(tensor) == top
        if leaf(name) != "weight" and not _INPUT_NAME.search(leaf(name))
    }
    return replace(inventory, tensors=inventory.tensors | turned)


def _is_copy(tensor: Tensor, sources: dict[str, Tensor]) -> bool:
    """Two vectors may be equal by chance, so they must also share their memory."""
    return any(
        (tensor.ndim == 2 or tensor.data_ptr() == used.data_ptr()) and same_values(tensor, used)
        for used in sources.values()
    )


def _active_modules(inventory: Inventory, layers: list[Layer]) -> list[str]:
    """Activations and the like, other than a final softmax or a home-made cell's own."""
    cells = [layer.module for layer in layers if layer.home_made]
    return [
        name
        for name, kind in inventory.modules.items()
        if kind.removeprefix("torch.nn.modules.").startswith(_ACTIVE)
        and not kind.endswith("Softmax")
        and not (kind.endswith(("Tanh", "Sigmoid")) and any(is_under(name, c) for c in cells))
    ]


def _refuse_other_kinds(inventory: Inventory) -> None:
    """Raise for a transformer, a QRNN, or recurrent layers with options that we do not compute."""
    names = list(inventory.tensors)
    if not any("weight_hh" in name for name in names):
        if attention := list(filter(_ATTENTION.search, names)):
            raise CheckpointError(f"it is a transformer (it has {attention[0]}).\n{_ONLY}")
        if quasi := list(filter(_QRNN.search, [*names, *inventory.modules.values()])):
            raise CheckpointError(
                f"it is a QRNN (it has {quasi[0]}), which has no recurrent weights.\n{_ONLY}"
            )
    if backward := list(filter(_BACKWARD_PART.search, names)):
        raise CheckpointError(
            f"it is bidirectional (it has {backward[0]}), so its states see the future.\n{_ONLY}"
        )
    for module, kind in inventory.modules.items():
        if ".quantized." in kind:
            raise CheckpointError(f"{module} is quantised.\nPass the model as it was before that.")
        if inventory.values.get(f"{module}.max_norm") and "Embedding" in kind:
            raise CheckpointError(
                f"{module} rescales its rows as it is used (max_norm), which we do not.\n"
                "Renormalise the weights once, and pass the state dict."
            )


def refuse_nan(weights: Mapping[str, Tensor]) -> None:
    if broken := [name for name, weight in weights.items() if not weight.float().isfinite().all()]:
        raise CheckpointError(
            f"there are NaN or infinite weights in {listed(broken)}: training diverged, or the "
            "file is damaged.\nUse an earlier checkpoint."
        )


def _find_ends(
    inventory: Inventory, layers: list[Layer], settings: LoadSettings, assumptions: list[str]
) -> dict[str, str]:
    """Their name for each of our tensors outside the layers, in the reading that explains most."""
    names = [name for name, tensor in inventory.tensors.items() if tensor.ndim == 2]
    names.sort(key=lambda name: name in inventory.buffers)  # trained matrices come first
    matrices = {name: inventory.tensors[name] for name in names[:MAX_MATRICES]}
    inputs, top = layers[0].input_size, layers[-1].output_size
    readings = [e for e in _readings(matrices, inputs, top) if _obeys(e, inventory, settings)]
    if not readings:
        shapes = listed((f"{name} {tuple(m.shape)}" for name, m in matrices.items()), 8)
        raise CheckpointError(
            f"load.embedding={settings.embedding} and load.decoder={settings.decoder} do not fit "
            f"layers that read {inputs} and give {top} values.\nChoose among: {shapes}"
        )
    ranks = {ends: _rank(ends, inventory) for ends in readings}
    highest = max(ranks.values())
    best, *equals = [ends for ends in readings if ranks[ends] == highest]
    # Readings that differ only in which copy of a matrix they name are the same.
    swaps = [(a, b) for other in equals for a, b in zip(best, other, strict=True) if a != b]
    if not all(a and b and same_values(matrices[a], matrices[b]) for a, b in swaps):
        assumptions.append(
            "shapes and names do not tell the embedding from the decoder. Confirm or swap: "
            f"load.embedding={best.embedding or 'none'} load.decoder={best.decoder or 'none'}."
        )
    if best.projection and settings.decoder is None:
        assumptions.append(
            f"{best.projection} was taken to feed the decoder with no activation between them. "
            f"Confirm that with load.decoder={best.decoder}."
        )
    return _names(best, inventory)


def _readings(matrices: dict[str, Tensor], inputs: int, top: int) -> Iterator[Ends]:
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


def _obeys(ends: Ends, inventory: Inventory, settings: LoadSettings) -> bool:
    def fits(name: str | None, wish: str | None) -> bool:
        if wish is None or name is None:
            return wish in (None, "none")
        return is_under(name, wish)

    if settings.decoder == "tied":
        tied = ends.decoder is not None and ends.decoder == ends.embedding
        return tied and fits(ends.embedding, settings.embedding)
    # The matrix of an nn.Linear is not an embedding, whatever its shape.
    is_linear = ends.embedding and inventory.owner(ends.embedding).endswith(".Linear")
    if is_linear and settings.embedding is None:
        return False
    return fits(ends.embedding, settings.embedding) and fits(ends.decoder, settings.decoder)


def _rank(ends: Ends, inventory: Inventory) -> tuple[int, ...]:
    """Prefer the reading that explains more tensors, then the one that their names support."""
    explained = set(_names(ends, inventory).values())
    shared = ends.decoder is not None and ends.decoder == ends.embedding
    # One matrix alone is an embedding with no decoder, unless something says that it is tied.
    said = any(v is True for key in ("tied", "tie_weights") for v in inventory.named(key))
    tying = 0 if not shared else 1 if said else -1
    signs = _input_signs(ends.embedding, inventory)
    signs -= _input_signs(None if shared else ends.decoder, inventory)
    is_named_projection = "proj" in (ends.projection or "").lower()
    return len(explained - inventory.buffers), tying, signs, len(explained), is_named_projection


def _input_signs(name: str | None, inventory: Inventory) -> int:
    if name is None:
        return 0
    role = leaf(name.removesuffix(".weight"))
    is_embedding = inventory.owner(name).endswith("Embedding")
    return 4 * is_embedding + bool(_INPUT_NAME.search(role)) - bool(_OUTPUT_NAME.search(role))


def _names(ends: Ends, inventory: Inventory) -> dict[str, str]:
    """Their name for each of our matrices, and for the biases that go with those."""
    names, tensors = {f"{k}.weight": v for k, v in ends._asdict().items() if v}, inventory.tensors
    for part, name in (("projection", ends.projection), ("decoder", ends.decoder)):
        if name is None:
            continue
        fitting = [n for n, tensor in tensors.items() if tensor.shape == (len(tensors[name]),)]
        # A tied matrix is saved under two names, and its bias is beside only one of them.
        copies = [n for n, tensor in tensors.items() if same_values(tensor, tensors[name])]
        beside = [join(parent(n), leaf(n).replace("weight", "bias")) for n in [name, *copies]]
        # A decoder written as `F.linear(h, embedding.weight, self.bias)` has its bias elsewhere.
        alone = [n for n in fitting if join(parent(n), "weight") not in tensors]
        loose = [n for n in alone if _BIAS_NAME.search(leaf(n)) and part == "decoder"]
        if neighbours := [n for n in beside if n in fitting]:
            names[f"{part}.bias"] = neighbours[0]
        elif len(loose) == 1:
            names[f"{part}.bias"] = loose[0]
    return names
