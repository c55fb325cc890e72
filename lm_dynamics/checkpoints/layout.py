"""From someone else's weights to our network, with every tensor accounted for."""

from dataclasses import dataclass, replace

from torch import Tensor

from lm_dynamics.checkpoints.ends import Ends, find_ends
from lm_dynamics.checkpoints.inventory import Inventory, is_under, listed
from lm_dynamics.checkpoints.recurrent import Stack, find_stack
from lm_dynamics.checkpoints.refusals import refuse_nan, refuse_other_kinds
from lm_dynamics.checkpoints.selection import same_values, select_model
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.errors import CheckpointError
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork

# Of torch.nn's modules without weights, these change the numbers that pass through them.
_ACTIVE = ("activation.", "normalization.", "batchnorm.", "instancenorm.", "pooling.")


@dataclass(frozen=True)
class Layout:
    architecture: Architecture
    weights: dict[str, Tensor]  # under our names; still their tensors, not copies
    sources: dict[str, Tensor]  # under theirs
    assumptions: list[str]  # each with the override that settles it
    doubts: list[str]  # buffers and weightless modules, which may or may not take part

    def network(self) -> RecurrentNetwork:
        """A float32 copy on the CPU."""
        refuse_nan(self.sources)
        return RecurrentNetwork.from_weights(self.architecture, self.weights)


def find_layout(found: Inventory, settings: LoadSettings) -> Layout:
    """Read the weights as an embedding, a recurrent stack and a decoder, or say why not."""
    found = select_model(found, settings)
    refuse_other_kinds(found)
    stack = find_stack(found, settings)
    used = [name for layer in stack.layers for name in layer.sources]
    rest = replace(found, tensors={n: t for n, t in found.tensors.items() if n not in used})
    ends, biases, assumptions = find_ends(rest, stack, settings)

    weights = {
        f"cells.{number}.rnn.{part}_l0": weight
        for number, layer in enumerate(stack.layers)
        for part, weight in layer.weights.items()
    }
    names = {f"{part}.weight": name for part, name in vars(ends).items() if name}
    names |= {f"{part}.bias": name for part, name in biases.items()}
    weights |= {ours: found.tensors[theirs] for ours, theirs in names.items()}
    sources = {name: found.tensors[name] for name in [*used, *names.values()]}
    architecture = _architecture(stack, ends, found)

    unused = _unused(found, sources)
    if settings.decoder == "none":
        unused = [n for n in unused if architecture.vocabulary_size not in found.tensors[n].shape]
    if trained := [name for name in unused if name not in found.buffers]:
        raise unexplained(trained, architecture)
    doubts = unused + _active_modules(found, stack)
    return Layout(architecture, weights, sources, stack.assumptions + assumptions, doubts)


def unexplained(names: list[str], architecture: Architecture) -> CheckpointError:
    return CheckpointError(
        f"it reads as a {architecture.describe()}, but that leaves out {listed(names, 6)}, so we "
        "would compute another model.\nIf those play no part in predicting the next token, say "
        f"so: load.ignore=[{','.join(names[:6])}]"
    )


def _architecture(stack: Stack, ends: Ends, found: Inventory) -> Architecture:
    inputs = stack.layers[0].input_size
    embedding, projection, decoder = (found.tensors.get(name or "") for name in vars(ends).values())
    return Architecture(
        cell=stack.cell,
        vocabulary_size=inputs if embedding is None else len(embedding),
        embedding_size=None if embedding is None else inputs,
        widths=tuple(layer.width for layer in stack.layers),
        tied=embedding is not None and decoder is not None and same_values(embedding, decoder),
        projection_size=None if projection is None else len(projection),
        decoder=decoder is not None,
    )


def _unused(found: Inventory, sources: dict[str, Tensor]) -> list[str]:
    """Leftovers, but for second names and copies of what is used. Vectors are equal by chance."""

    def is_copy(tensor: Tensor) -> bool:
        return any(
            (tensor.ndim == 2 or tensor.data_ptr() == used.data_ptr()) and same_values(tensor, used)
            for used in sources.values()
        )

    return [n for n, tensor in found.tensors.items() if n not in sources and not is_copy(tensor)]


def _active_modules(found: Inventory, stack: Stack) -> list[str]:
    """Activations and the like, other than a final softmax or a home-made cell's own."""
    cells = [layer.module for layer in stack.layers if layer.home_made]
    return [
        name
        for name, kind in found.modules.items()
        if kind.removeprefix("torch.nn.modules.").startswith(_ACTIVE)
        and not kind.endswith("Softmax")
        and not (kind.endswith(("Tanh", "Sigmoid")) and any(is_under(name, c) for c in cells))
    ]
