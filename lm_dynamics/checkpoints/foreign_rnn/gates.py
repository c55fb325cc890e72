"""Hand-written LSTMs and GRUs that keep a separate matrix for each gate.

Their names tell the gates. They are names that differ in one place only, such as `W_xi`, `W_xf`,
`W_xc` and `W_xo`. What neither names nor shapes tell is asked for, since no one form is usual.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lm_dynamics.checkpoints.foreign_rnn.inventory import Inventory, join, leaf, parent
from lm_dynamics.checkpoints.foreign_rnn.layers import Layer, cell_key, role
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import CheckpointError

_CANDIDATE = "candidate|cand|cellstate|cell|new|g|c"
_LSTM = {"i": "input|in|i", "f": "forget|f", "g": f"{_CANDIDATE}|u|j", "o": "output|out|o"}
_GRU = {"r": "reset|r", "z": "update|z|u", "n": f"{_CANDIDATE}|hidden|n|h"}
_FILLER = re.compile(r"gate|layer|linear|weights?|[^a-z]")
_READS_INPUT = re.compile(r"[wb]?(ias)?(x|i|in|input)(to)?[wb]?")
_READS_STATE = re.compile(r"[wb]?(ias)?(h|hid|hidden|state|rec|recurrent)(to)?[wb]?")

_QUESTIONS = {
    "state_first": "true if {detail}",
    "transposed": "true if its matrices are applied as x @ W, false for W @ x or F.linear",
    "reset_after": "true if the candidate reads r * (U h), false for U (r * h)",
    "update_keeps": "true if the new state is z * h + (1 - z) * n, false for (1 - z) * h + z * n",
}


class UndecidedError(CheckpointError):
    """The weights fit several cells. Each of the `load.` settings in `keys` is true or false."""

    keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Family:
    """One tensor for each gate, in PyTorch's order."""

    names: tuple[str, ...]
    shape: torch.Size
    label: str  # what is left of their names without the gate

    @property
    def reads_state(self) -> int:
        """1 if it is named for the state, -1 if for the input, and otherwise 0."""
        return bool(_READS_STATE.fullmatch(self.label)) - bool(_READS_INPUT.fullmatch(self.label))


@dataclass
class _Choices:
    settings: LoadSettings
    open: dict[str, str] = field(default_factory=dict)

    def ask(self, key: str, detail: str = "") -> bool:
        if (answer := getattr(self.settings, key)) is None:
            self.open.setdefault(key, _QUESTIONS[key].format(detail=detail))
        return bool(answer)


def find_by_gate(inventory: Inventory, settings: LoadSettings) -> list[Layer]:
    """The layers that have a matrix for each gate, with those stacked as PyTorch stacks them."""
    groups: dict[tuple[str, ...], dict[str, Tensor]] = {}
    for name, tensor in inventory.tensors.items():
        groups.setdefault(cell_key(name), {})[name] = tensor
    choices = _Choices(settings)
    layers = [
        layer
        for tensors in groups.values()
        for gates in (_LSTM, _GRU)
        if (layer := _layer(list(_families(tensors, gates)), inventory, choices))
    ]
    if layers and choices.open:
        error = UndecidedError(
            f"it has a matrix for each gate, such as {layers[0].name}, and its weights do not show "
            "how its code applies them.\nLoad the live module, or set each of these:"
            + "".join(f"\n  load.{key}: {question}" for key, question in choices.open.items())
        )
        error.keys = tuple(choices.open)
        raise error
    return layers


def _families(tensors: dict[str, Tensor], gates: dict[str, str]) -> Iterator[_Family]:
    places: dict[tuple[str, str, torch.Size], dict[str, set[str]]] = {}
    for name, tensor in tensors.items():
        if tensor.ndim != 2 and leaf(name) in ("weight", "bias"):  # an nn.Linear's, or a norm's
            continue
        short = _FILLER.sub("", role(name).lower())[:60]
        for gate, spellings in gates.items():
            for word in spellings.split("|"):
                for match in re.finditer(f"(?={word})", short):
                    place = short[: match.start()], short[match.start() + len(word) :], tensor.shape
                    places.setdefault(place, {}).setdefault(gate, set()).add(name)
    for (before, after, shape), members in places.items():
        names = tuple(name for gate in gates for name in members.get(gate, ()))
        if len(members) == len(names) == len(set(names)) == len(gates):
            yield _Family(names, shape, before + after)


def _layer(families: list[_Family], inventory: Inventory, choices: _Choices) -> Layer | None:
    matrices = [family for family in families if len(family.shape) == 2]
    square = [family for family in matrices if family.shape[0] == family.shape[1]]
    if len(matrices) == 1 and not square:
        parts = _side_by_side(matrices[0], inventory, choices)
    elif len(matrices) == 2 and square:
        matrices = _input_first(matrices, choices)
        parts = _apart(matrices[0], matrices[1], inventory, choices)
    else:
        return None
    ih, hh, transposed = parts
    weights, sources = {"weight_ih": ih, "weight_hh": hh}, [n for f in matrices for n in f.names]
    count, width = len(matrices[0].names), hh.shape[1]
    if len(ih) != count * width or len(hh) != count * width:
        return None

    loose = [f for f in families if f.shape == (width,) and re.search("^b|b$|bias", f.label)]
    loose.sort(key=lambda family: family.reads_state)
    if count == 3 and len(loose) == 2 and loose[0].reads_state == loose[1].reads_state:
        return None  # a GRU's reset gate scales only one of the two
    bias_names = [
        [join(parent(n), "bias") * (leaf(n) == "weight") for n in f.names] for f in matrices
    ]
    biases = [
        *zip(("bias_ih", "bias_hh"), bias_names, strict=False),
        *((part, f.names) for part, f in zip(("bias_ih", "bias_hh"), loose, strict=False)),
    ]
    for part, names in biases:
        used = {n: b for n in names if (b := inventory.tensors.get(n)) is not None}
        used = {name: bias for name, bias in used.items() if bias.shape == (width,)}
        stacked = torch.cat([used.get(name, ih.new_zeros(width)).float() for name in names])
        weights[part] = weights.get(part, 0) + stacked
        sources += used

    if count == 3:
        if len(matrices) == 2:  # one matrix over both cannot keep the state's share apart
            choices.ask("reset_after")
        choices.ask("update_keeps")
    name = matrices[-1].names[0]
    return Layer(
        name,
        parent(name.removesuffix(".weight")),
        weights,
        tuple(sources),
        home_made=True,
        by_gate=True,
        transposed=transposed,
        resets_first=count == 3 and len(matrices) == 1,
    )


def _input_first(pair: list[_Family], choices: _Choices) -> list[_Family]:
    first, second = pair
    if first.shape != second.shape:
        swapped = first.shape[0] == first.shape[1]
    elif first.reads_state != second.reads_state:
        swapped = first.reads_state > second.reads_state
    else:  # some call the state's matrix U, and some the input's
        detail = f"{first.names[0]} reads the state, false if {second.names[0]} does"
        swapped = choices.ask("state_first", detail)
    return pair[::-1] if swapped else pair


def _apart(
    inputs: _Family, state: _Family, inventory: Inventory, choices: _Choices
) -> tuple[Tensor, Tensor, bool]:
    """The stacked weights for the input and for the state, and whether they are for `x @ W`."""
    if inputs.shape != state.shape and _is_bare(inputs):
        transposed = inputs.shape[0] != state.shape[0]
    else:
        transposed = (_is_bare(inputs) or _is_bare(state)) and choices.ask("transposed")
    ih, hh = (_stacked(f, inventory, transposed and _is_bare(f)) for f in (inputs, state))
    return ih, hh, transposed


def _side_by_side(
    family: _Family, inventory: Inventory, choices: _Choices
) -> tuple[Tensor, Tensor, bool]:
    """As `_apart`, where each gate has one matrix that reads the input and the state together."""
    transposed = _is_bare(family) and family.shape[0] > family.shape[1]
    both, width = _stacked(family, inventory, transposed), min(family.shape)
    if choices.ask("state_first", f"{family.names[0]} reads [state, input], false for the reverse"):
        both = both.roll(-width, dims=1)
    return both[:, :-width], both[:, -width:], transposed


def _is_bare(family: _Family) -> bool:
    """Whether it is no nn.Linear's weight, and so may be applied from either side."""
    return leaf(family.names[0]) != "weight"


def _stacked(family: _Family, inventory: Inventory, transposed: bool) -> Tensor:
    matrices = [inventory.tensors[name] for name in family.names]
    return torch.cat([matrix.T if transposed else matrix for matrix in matrices])
