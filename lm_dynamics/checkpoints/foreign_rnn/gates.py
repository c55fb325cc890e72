"""Hand-written LSTMs and GRUs that keep a separate matrix for each gate.

Their names tell the gates. They are names that differ in one place only, such as `W_xi`, `W_xf`,
`W_xc` and `W_xo`. What neither names nor shapes tell is asked for, since no one form is usual.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import Tensor

from lm_dynamics.checkpoints.foreign_rnn.inventory import Inventory, leaf
from lm_dynamics.checkpoints.foreign_rnn.layers import Layer, bias_beside, cell_key, role
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import CheckpointError

_CANDIDATE = "candidate|cand|cellstate|cell|new|g|c"
_LSTM = {"i": "input|in|i", "f": "forget|f", "g": f"{_CANDIDATE}|u|j", "o": "output|out|o"}
_GRU = {"r": "reset|r", "z": "update|z|u", "n": f"{_CANDIDATE}|hidden|n|h"}
_FILLER = re.compile(r"gate|layer|linear|weights?|[^a-z]")
_READS_INPUT = re.compile(r"[wb]?(ias)?(x|i|in|input)(to)?[wb]?")
_READS_STATE = re.compile(r"[wb]?(ias)?(h|hid|hidden|state|rec|recurrent)(to)?[wb]?")


class UndecidedError(CheckpointError):
    """The weights fit several cells. Each of the `load.` settings in `keys` is true or false."""

    keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Family:
    """One tensor for each gate, in PyTorch's order."""

    names: tuple[str, ...]
    tensors: list[Tensor]
    shape: torch.Size
    label: str  # what is left of their names without the gate

    @property
    def reads_state(self) -> int:
        """1 if it is named for the state, -1 if for the input, and otherwise 0."""
        return bool(_READS_STATE.fullmatch(self.label)) - bool(_READS_INPUT.fullmatch(self.label))

    @property
    def is_bare(self) -> bool:
        """Whether it is no nn.Linear's weight, and so may be applied from either side."""
        return leaf(self.names[0]) != "weight"

    def stacked(self, transposed: bool) -> Tensor:
        return torch.cat([m.T if transposed and self.is_bare else m for m in self.tensors])


@dataclass
class _Choices:
    settings: LoadSettings
    open: dict[str, str] = field(default_factory=dict)

    def ask(self, key: str, question: str) -> bool:
        if (answer := getattr(self.settings, key)) is None:
            self.open.setdefault(key, question)
        return bool(answer)


def find_by_gate(inventory: Inventory, settings: LoadSettings) -> list[Layer]:
    """The layers that have a matrix for each gate, with those stacked as PyTorch stacks them."""
    groups: dict[tuple[str, ...], dict[str, Tensor]] = {}
    for name, tensor in inventory.tensors.items():
        groups.setdefault(cell_key(name), {})[name] = tensor
    choices = _Choices(settings)
    kinds = product(groups.values(), (_LSTM, _GRU))
    candidates = (_layer(list(_families(*kind)), inventory, choices) for kind in kinds)
    layers = list(filter(None, candidates))
    if layers and choices.open:
        error = UndecidedError(
            f"it has a matrix for each gate, such as {layers[0].name}, and its weights do not show "
            "how its code applies them.\nLoad the live module, or set each of these:"
            + "".join(f"\n  load.{key}: true if {text}" for key, text in choices.open.items())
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
            yield _Family(names, [tensors[name] for name in names], shape, before + after)


def _layer(families: list[_Family], inventory: Inventory, choices: _Choices) -> Layer | None:
    matrices = [family for family in families if len(family.shape) == 2]
    has_square = any(family.shape[0] == family.shape[1] for family in matrices)
    if len(matrices) == 1 and not has_square:
        ih, hh, transposed = _side_by_side(matrices[0], choices)
    elif len(matrices) == 2 and has_square:
        matrices = _input_first(matrices, choices)
        transposed = _is_transposed(matrices[0], matrices[1], choices)
        ih, hh = (family.stacked(transposed) for family in matrices)
    else:
        return None
    weights, sources = {"weight_ih": ih, "weight_hh": hh}, [n for f in matrices for n in f.names]
    count, width = len(matrices[0].names), hh.shape[1]
    if len(ih) != count * width or len(hh) != count * width:
        return None

    loose = [f for f in families if f.shape == (width,) and re.search("^b|b$|bias", f.label)]
    loose.sort(key=lambda family: family.reads_state)
    if count == 3 and len(loose) == 2 and loose[0].reads_state == loose[1].reads_state:
        return None  # a GRU's reset gate scales only one of the two
    parts = ("bias_ih", "bias_hh")
    beside = zip(parts, (tuple(map(bias_beside, f.names)) for f in matrices), strict=False)
    for part, names in (*beside, *zip(parts, (f.names for f in loose), strict=False)):
        used = {n: b for n in names if (b := inventory.tensors.get(n)) is not None}
        used = {name: bias for name, bias in used.items() if bias.shape == (width,)}
        stacked = torch.cat([used.get(name, ih.new_zeros(width)).float() for name in names])
        weights[part] = weights.get(part, 0) + stacked
        sources += used

    if count == 3:
        if len(matrices) == 2:  # one matrix over both cannot keep the state's share apart
            choices.ask("reset_after", "the candidate reads r * (U h), false for U (r * h)")
        forms = "z * h + (1 - z) * n, false for (1 - z) * h + z * n"
        choices.ask("update_keeps", f"the new state is {forms}")
    layer = Layer(matrices[-1].names[0], weights, tuple(sources), home_made=True, by_gate=True)
    return replace(layer, transposed=transposed, resets_first=count == 3 and len(matrices) == 1)


def _input_first(pair: list[_Family], choices: _Choices) -> list[_Family]:
    first, second = pair
    if first.shape != second.shape:
        swapped = first.shape[0] == first.shape[1]
    elif first.reads_state != second.reads_state:
        swapped = first.reads_state > second.reads_state
    else:  # some call the state's matrix U, and some the input's
        question = f"{first.names[0]} reads the state, false if {second.names[0]} does"
        swapped = choices.ask("state_first", question)
    return pair[::-1] if swapped else pair


def _is_transposed(inputs: _Family, state: _Family, choices: _Choices) -> bool:
    """Whether the matrices are stored for `x @ W`."""
    if inputs.shape != state.shape and inputs.is_bare:
        return inputs.shape[0] != state.shape[0]
    question = "its matrices are applied as x @ W, false for W @ x or F.linear"
    return (inputs.is_bare or state.is_bare) and choices.ask("transposed", question)


def _side_by_side(family: _Family, choices: _Choices) -> tuple[Tensor, Tensor, bool]:
    """The input's and the state's part of matrices that read both, and whether for `x @ W`."""
    transposed = family.is_bare and family.shape[0] > family.shape[1]
    both, width = family.stacked(transposed), min(family.shape)
    if choices.ask("state_first", f"{family.names[0]} reads [state, input], false for the reverse"):
        both = both.roll(-width, dims=1)
    return both[:, :-width], both[:, -width:], transposed
