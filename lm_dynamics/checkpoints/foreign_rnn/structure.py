"""Reading weights as an embedding, recurrent layers and a decoder, with none left unexplained."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from torch import Tensor

from lm_dynamics.checkpoints.foreign_rnn.gates import find_by_gate
from lm_dynamics.checkpoints.foreign_rnn.inventory import (
    Inventory,
    is_under,
    join,
    leaf,
    listed,
    parent,
    same_values,
    select_model,
)
from lm_dynamics.checkpoints.foreign_rnn.layers import Stack, find_stacked, make_stack
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork

# Of torch.nn's modules without weights, these change the numbers that pass through them.
_ACTIVE = ("activation.", "normalization.", "batchnorm.", "instancenorm.", "pooling.")

_ONLY = "Only left-to-right LSTMs, GRUs and plain RNNs can be analysed."
_ATTENTION = re.compile(r"attn|attention|in_proj_weight|transformer|\b[qkv]_proj", re.IGNORECASE)
_BACKWARD_PART = re.compile(r"_reverse$|(^|[._])(backward|bwd)[._].*weight_hh", re.IGNORECASE)
_QRNN = re.compile(r"rnns\.\d+\.(layers\.\d+\.)?linear\.weight|qrnn", re.IGNORECASE)

MAX_MATRICES = 10  # more than this cannot all be used, and the rest are refused by name
_INPUT_NAME = re.compile(r"emb|enc|lookup|lut|wte|input", re.IGNORECASE)
_OUTPUT_NAME = re.compile(
    r"dec|out|head|fc|linear|logit|softmax|classif|proj|h2o|generator", re.IGNORECASE
)


@dataclass(frozen=True)
class Structure:
    architecture: Architecture
    weights: dict[str, Tensor]  # their tensors, under the names that our network uses
    sources: dict[str, Tensor]  # the same tensors, under their own names
    assumptions: list[str]  # each with the override that settles it
    doubts: list[str]  # buffers and weightless modules, which may or may not take part
    masks_zero: bool = False  # whether their model skips the token with id 0

    def network(self) -> RecurrentNetwork:
        """A float32 copy on the CPU."""
        refuse_nan(self.sources)
        return RecurrentNetwork.from_weights(self.architecture, self.weights)


@dataclass(frozen=True)
class Ends:
    """Tensor names. A decoder that is the embedding is tied to it."""

    embedding: str | None
    projection: str | None
    decoder: str | None

    @property
    def names(self) -> set[str]:
        return {name for name in (self.embedding, self.projection, self.decoder) if name}


def find_structure(inventory: Inventory, settings: LoadSettings) -> Structure:
    """Read the weights as an embedding, a recurrent stack and a decoder, or say why not."""
    inventory = select_model(inventory, settings)
    refuse_other_kinds(inventory)
    layers = find_by_gate(inventory, settings) or find_stacked(inventory, settings)
    stack = make_stack(layers, inventory, settings)
    used = [name for layer in stack.layers for name in layer.sources]
    if stack.layers[-1].transposed:
        inventory = _with_decoder_turned(inventory, used, stack.layers[-1].output_size)
    places = {inventory.tensors[name].data_ptr() for name in used}  # under any of their names
    others = {n: t for n, t in inventory.tensors.items() if t.data_ptr() not in places}
    rest = replace(inventory, tensors=others)
    ends, biases, assumptions = find_ends(rest, stack, settings)

    weights = {
        f"cells.{number}.rnn.{part}_l0": weight
        for number, layer in enumerate(stack.layers)
        for part, weight in layer.weights.items()
    }
    names = {f"{part}.weight": name for part, name in vars(ends).items() if name}
    names |= {f"{part}.bias": name for part, name in biases.items()}
    weights |= {ours: inventory.tensors[theirs] for ours, theirs in names.items()}
    sources = {name: inventory.tensors[name] for name in [*used, *names.values()]}
    architecture = _architecture(stack, ends, inventory)

    unused = _unused(inventory, sources)
    if settings.decoder == "none":
        unused = [
            n for n in unused if architecture.vocabulary_size not in inventory.tensors[n].shape
        ]
    if trained := [name for name in unused if name not in inventory.buffers]:
        raise unexplained(trained, architecture)
    doubts = unused + _active_modules(inventory, stack)
    return Structure(architecture, weights, sources, stack.assumptions + assumptions, doubts)


def _with_decoder_turned(inventory: Inventory, used: list[str], top: int) -> Inventory:
    """Code that writes its gates as `x @ W` writes a bare decoder that way too."""
    turned = {
        name: tensor.T
        for name, tensor in inventory.tensors.items()
        if name not in used and tensor.ndim == 2 and len(tensor) == top
        if leaf(name) != "weight" and not _INPUT_NAME.search(leaf(name))
    }
    return replace(inventory, tensors=inventory.tensors | turned)


def unexplained(names: list[str], architecture: Architecture) -> CheckpointError:
    return CheckpointError(
        f"it reads as a {architecture.describe()}, but that leaves out {listed(names, 6)}, so we "
        "would compute another model.\nIf those play no part in predicting the next token, say "
        f"so: load.ignore=[{','.join(names[:6])}]"
    )


def _architecture(stack: Stack, ends: Ends, inventory: Inventory) -> Architecture:
    inputs = stack.layers[0].input_size
    embedding, projection, decoder = (
        inventory.tensors.get(name or "") for name in vars(ends).values()
    )
    sizes = tuple(len(layer.weights.get("weight_hr", ())) for layer in stack.layers)
    return Architecture(
        cell=stack.cell,
        vocabulary_size=inputs if embedding is None else len(embedding),
        embedding_size=None if embedding is None else inputs,
        widths=tuple(layer.width for layer in stack.layers),
        tied=embedding is not None and decoder is not None and same_values(embedding, decoder),
        projection_size=None if projection is None else len(projection),
        decoder=decoder is not None,
        proj_sizes=sizes if any(sizes) else (),
        gate_activation=stack.gate_activation,
        reset_after=stack.reset_after,
    )


def _unused(inventory: Inventory, sources: dict[str, Tensor]) -> list[str]:
    """The unused tensors, except copies of used ones. Two vectors may be equal by chance."""

    def is_copy(tensor: Tensor) -> bool:
        return any(
            (tensor.ndim == 2 or tensor.data_ptr() == used.data_ptr()) and same_values(tensor, used)
            for used in sources.values()
        )

    return [
        n for n, tensor in inventory.tensors.items() if n not in sources and not is_copy(tensor)
    ]


def _active_modules(inventory: Inventory, stack: Stack) -> list[str]:
    """Activations and the like, other than a final softmax or a home-made cell's own."""
    cells = [layer.module for layer in stack.layers if layer.home_made]
    return [
        name
        for name, kind in inventory.modules.items()
        if kind.removeprefix("torch.nn.modules.").startswith(_ACTIVE)
        and not kind.endswith("Softmax")
        and not (kind.endswith(("Tanh", "Sigmoid")) and any(is_under(name, c) for c in cells))
    ]


def refuse_other_kinds(inventory: Inventory) -> None:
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


def find_ends(
    inventory: Inventory, stack: Stack, settings: LoadSettings
) -> tuple[Ends, dict[str, str], list[str]]:
    """The reading that explains the most weights, its biases by part, and what it assumes.

    `inventory` is without the recurrent layers.
    """
    matrices = _candidates(inventory)
    readings = [e for e in _readings(matrices, stack) if _obeys(e, inventory, settings)]
    if not readings:
        shapes = listed((f"{name} {tuple(m.shape)}" for name, m in matrices.items()), 8)
        raise CheckpointError(
            f"load.embedding={settings.embedding} and load.decoder={settings.decoder} do not fit "
            f"layers that read {stack.layers[0].input_size} and give "
            f"{stack.layers[-1].output_size} values.\nChoose among: {shapes}"
        )
    ranks = {ends: _rank(ends, inventory) for ends in readings}
    highest = max(ranks.values())
    best, *equals = [ends for ends in readings if ranks[ends] == highest]
    assumptions = []
    if any(not _same_reading(best, other, inventory) for other in equals):
        assumptions.append(
            "shapes and names do not tell the embedding from the decoder. Confirm or swap: "
            f"load.embedding={best.embedding or 'none'} load.decoder={best.decoder or 'none'}."
        )
    if best.projection and settings.decoder is None:
        assumptions.append(
            f"{best.projection} was taken to feed the decoder with no activation between them. "
            f"Confirm that with load.decoder={best.decoder}."
        )
    return best, _biases(best, inventory), assumptions


def _candidates(inventory: Inventory) -> dict[str, Tensor]:
    """Trained matrices before buffers, and no more than can be tried in every role."""
    names = [name for name, tensor in inventory.tensors.items() if tensor.ndim == 2]
    names.sort(key=lambda name: name in inventory.buffers)
    return {name: inventory.tensors[name] for name in names[:MAX_MATRICES]}


def _readings(matrices: dict[str, Tensor], stack: Stack) -> Iterator[Ends]:
    inputs, top = stack.layers[0].input_size, stack.layers[-1].output_size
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
    kind = inventory.modules.get(parent(ends.embedding or ""), "")
    if kind.endswith(".Linear") and ends.embedding and settings.embedding is None:
        return False
    return fits(ends.embedding, settings.embedding) and fits(ends.decoder, settings.decoder)


def _rank(ends: Ends, inventory: Inventory) -> tuple[int, ...]:
    """Prefer the reading that explains more tensors, then the one that their names support."""
    biases = _biases(ends, inventory)
    explained = ends.names | set(biases.values())
    shared = ends.decoder is not None and ends.decoder == ends.embedding
    # One matrix alone is an embedding with no decoder, unless something says that it is tied.
    said = any(v is True for key in ("tied", "tie_weights") for v in inventory.named(key))
    tying = 0 if not shared else 1 if said else -1
    return (
        len(explained - inventory.buffers),
        tying,
        _input_signs(ends.embedding, inventory)
        - _input_signs(None if shared else ends.decoder, inventory),
        len(explained),
        "proj" in (ends.projection or "").lower(),
    )


def _input_signs(name: str | None, inventory: Inventory) -> int:
    if name is None:
        return 0
    role = leaf(name.removesuffix(".weight"))
    is_embedding = inventory.modules.get(parent(name), "").endswith("Embedding")
    return 4 * is_embedding + bool(_INPUT_NAME.search(role)) - bool(_OUTPUT_NAME.search(role))


def _biases(ends: Ends, inventory: Inventory) -> dict[str, str]:
    biases = {}
    for part, name in (("projection", ends.projection), ("decoder", ends.decoder)):
        if name is None:
            continue
        rows = (len(inventory.tensors[name]),)
        fitting = [n for n, tensor in inventory.tensors.items() if tensor.shape == rows]
        # A tied matrix is saved under two names, and its bias is beside only one of them.
        copies = [
            n for n, t in inventory.tensors.items() if same_values(t, inventory.tensors[name])
        ]
        beside = [join(parent(n), leaf(n).replace("weight", "bias")) for n in [name, *copies]]
        # A decoder written as `F.linear(h, embedding.weight, self.bias)` has its bias elsewhere.
        loose = [n for n in fitting if _is_loose_bias(n, inventory) and part == "decoder"]
        if neighbours := [n for n in beside if n in fitting]:
            biases[part] = neighbours[0]
        elif len(loose) == 1:
            biases[part] = loose[0]
    return biases


def _is_loose_bias(name: str, inventory: Inventory) -> bool:
    named = re.search(r"bias|^b(_|$)|_b$", leaf(name), re.IGNORECASE)
    return bool(named) and join(parent(name), "weight") not in inventory.tensors


def _same_reading(a: Ends, b: Ends, inventory: Inventory) -> bool:
    """Whether two readings differ only in which copy of a matrix they name."""
    pairs = (a.embedding, b.embedding), (a.projection, b.projection), (a.decoder, b.decoder)
    return all(
        x == y or bool(x and y and same_values(inventory.tensors[x], inventory.tensors[y]))
        for x, y in pairs
    )
