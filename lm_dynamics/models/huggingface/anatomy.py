"""Finding a model's blocks, MLPs and heads by running it once, with no list of architectures."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lm_dynamics.core.errors import CheckpointError
from lm_dynamics.models.huggingface import heads
from lm_dynamics.models.huggingface.heads import Mixer, Visit, is_map
from lm_dynamics.models.units import EMBEDDING, HEAD, Site

_TOKENS = 5
GATE = "forget"


@dataclass(frozen=True)
class Anatomy:
    """Modules are given by name, so it holds for every model of one configuration."""

    blocks: tuple[str, ...]
    width: int
    """Of what each block reads and passes on."""
    returned: int | None
    """The length of the tuple that a block returns, or None if it returns a bare tensor."""
    mlps: dict[str, int]
    """For each block, the linear map that reads its MLP's neurons, and their number. Empty unless
    every block has an MLP, and none has a mixture of experts."""
    mixers: dict[int, list[Mixer]]
    """By layer, for each block in which heads were found."""
    last_maps: tuple[str, ...]
    """The top block's linear maps, from the one that reads its last heads on."""


class EnoughError(Exception):
    """A hook raises it to end a forward pass, once all that was asked for has been read."""


class _Call(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


def _hidden(values: Any) -> Any:
    """The hidden states in what a block returns."""
    return values[0] if isinstance(values, tuple | list) else values


def _input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The hidden states that a module is called with."""
    return args[0] if args else kwargs.get("hidden_states")


def find_anatomy(model: Any) -> Anatomy:
    """`model` must be in evaluation mode. One that is not a causal stack of blocks is refused."""
    ids = torch.arange(2, 2 + _TOKENS, device=model.device)[None]
    names = {module: name for name, module in model.named_modules()}
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    with _recording(member for each in lists for member in each) as calls:
        model.base_model(input_ids=ids, use_cache=False)
    stacks = [stack for each in lists if (stack := _as_stack(each, calls))]
    if not stacks:
        raise CheckpointError(
            "no stack of blocks was found in it, each run once on all the tokens.\n"
            "Use a model that is built of such blocks."
        )
    stack = max(stacks, key=lambda s: sum(w.numel() for c in s for w in c.module.parameters()))
    top = stack[-1].output
    _refuse_acausal(model, ids, stack[-1])
    mlps, mixers = [_mlp(call) for call in stack], _mixers(stack, names)
    return Anatomy(
        blocks=tuple(names[call.module] for call in stack),
        width=_hidden(top).shape[-1],
        returned=None if isinstance(top, Tensor) else len(top),
        mlps={names[m.module]: m.args[0].shape[-1] for m in mlps if m} if all(mlps) else {},
        mixers=mixers,
        last_maps=_last_maps(stack[-1], mixers.get(len(stack) - 1, []), names),
    )


@contextmanager
def bypassed(
    model: nn.Module, anatomy: Anatomy, top: Tensor, blocks: int | None = None
) -> Iterator[None]:
    """Have the first `blocks`, or all, return `top`, so that a pass runs only what follows them."""
    result = top if anatomy.returned is None else (top, *[None] * (anatomy.returned - 1))
    with ExitStack() as stack:
        for block in map(model.get_submodule, anatomy.blocks[:blocks]):
            stack.enter_context(patch.object(block, "forward", lambda *args, **kwargs: result))
        yield


@contextmanager
def thinned(model: nn.Module, anatomy: Anatomy, tokens: Tensor) -> Iterator[None]:
    """Spare the top block's last maps all but these `tokens`, counted through a batch's rows."""

    def some(forward: Visit, x: Tensor) -> Tensor:
        chosen = forward(x.flatten(0, -2)[tokens])
        whole = chosen.new_zeros(x.shape[:-1].numel(), chosen.shape[1])
        return whole.index_copy_(0, tokens, chosen).view(*x.shape[:-1], -1)

    with ExitStack() as stack:
        for module in map(model.get_submodule, anatomy.last_maps):
            stack.enter_context(patch.object(module, "forward", partial(some, module.forward)))
        yield


def hooked(model: Any, anatomy: Anatomy, site: Site, hold: Visit, read: Visit) -> Any:
    """A context in which `hold` replaces the site's values, and then `read` sees them.

    The embedding and the gates can only be read.
    """

    def before_block(module: nn.Module, args: Any, kwargs: Any) -> None:
        read(_input(args, kwargs))

    def after_block(module: nn.Module, args: Any, output: Any) -> Any:
        values = read(hold(_hidden(output)))
        return values if isinstance(output, Tensor) else (values, *output[1:])

    if site.name == HEAD:
        return heads.hooked_heads(model, anatomy.mixers[site.layer], hold, read)
    if site.name == GATE:
        return heads.hooked_gate(model, anatomy.mixers[site.layer], read)
    if site.name == "mlp":
        reader = model.get_submodule(list(anatomy.mlps)[site.layer])
        return heads.hooked_input(reader, lambda x: read(hold(x)))
    block = model.get_submodule(anatomy.blocks[max(site.layer, 0)])
    if site == EMBEDDING:
        return block.register_forward_pre_hook(before_block, with_kwargs=True)
    return block.register_forward_hook(after_block)


def _mixers(stack: list[_Call], names: dict[Any, str]) -> dict[int, list[Mixer]]:
    """A mixer that runs more than once belongs to no one layer, and is left out."""
    blocks = [
        heads.find_mixers(call.module, partial(call.module, *call.args, **call.kwargs), names)
        for call in stack
    ]
    runs = Counter(mixer for mixers in blocks for mixer in mixers)
    own = ([mixer for mixer in mixers if runs[mixer] == 1] for mixers in blocks)
    return {layer: mixers for layer, mixers in enumerate(own) if mixers}


def _last_maps(top: _Call, mixers: list[Mixer], names: dict[Any, str]) -> tuple[str, ...]:
    """None in a block with experts, each of which reads tokens of its own."""
    if not mixers or _has_experts(top.module, _hidden(top.output).shape[-1]):
        return ()
    with _recording(filter(is_map, top.module.modules())) as calls:
        top.module(*top.args, **top.kwargs)
    maps = [names[call.module] for call in calls]
    return tuple(dropwhile(mixers[-1].projection.__ne__, maps))


def _as_stack(members: nn.ModuleList, calls: list[_Call]) -> list[_Call]:
    """The members' calls, if each ran once, in order, and all read and gave one shape."""
    stack = [call for call in calls if any(call.module is member for member in members)]
    ends = [x for call in stack for x in (_input(call.args, call.kwargs), _hidden(call.output))]
    shapes = {x.shape if isinstance(x, Tensor) else () for x in ends}
    in_order = [call.module for call in stack] == list(members) and len(set(members)) == len(stack)
    return stack if in_order and [shape[:-1] for shape in shapes] == [(1, _TOKENS)] else []


def _refuse_acausal(model: Any, ids: Tensor, top: _Call) -> None:
    changed = torch.cat([ids[:, :-1], ids[:, :1]], 1)
    with _recording([top.module]) as calls:
        model.base_model(input_ids=changed, use_cache=False)
    before, after = (_hidden(call.output)[0, :-1] for call in (top, calls[0]))
    if not before.isfinite().all():
        raise CheckpointError("its activations are NaN or infinite.\nUse an earlier checkpoint.")
    if ((before - after).abs().amax(1) > 1e-5 * before.abs().amax(1)).any():
        raise CheckpointError(
            "its states depend on later tokens, as those of a masked language model do.\n"
            "Use a causal language model, such as GPT-2."
        )


def _mlp(block: _Call) -> _Call | None:
    """The map that reads the block's MLP back to its own width, if it has one MLP for all tokens.

    Attention and state-space mixers also end in such a map, but what it reads mixes positions.
    Of several that do not, a branch that is a module of its own comes first, and then the widest.
    """
    width = _hidden(block.output).shape[-1]
    if _has_experts(block.module, width):
        return None
    with _recording(filter(is_map, block.module.modules())) as calls:
        block.module(*block.args, **block.kwargs)
    calls = [call for call in calls if call.args and call.args[0].shape[:-1].numel() == _TOKENS]
    children = set(block.module.children())
    downs = [n for n, call in enumerate(calls) if call.output.shape[-1] == width]
    downs.sort(key=lambda n: (calls[n].module not in children, calls[n].args[0].shape[-1], n))
    for n in reversed(downs):
        ups = [call for call in calls[:n] if call.args[0].shape[-1] == width]
        branch = [call.module for call in ups if call.args[0] is ups[-1].args[0]]
        if _keeps_positions_apart(block, branch, calls[n]):
            return calls[n]
    return None


def _keeps_positions_apart(block: _Call, ups: list[nn.Module], down: _Call) -> bool:
    """Whether a change to what `ups` give for the first token reaches `down` there alone."""

    def disturb(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        first = torch.arange(_TOKENS, device=output.device).view(*output.shape[:-1], 1) == 0
        return output + first * (1 + output.abs())  # which also wakes a unit that ReLU shuts

    with ExitStack() as stack, _recording([down.module]) as again:
        for up in ups:
            stack.enter_context(up.register_forward_hook(disturb))
        block.module(*block.args, **block.kwargs)
    changed = (again[0].args[0] != down.args[0]).reshape(_TOKENS, -1).any(1)
    return bool(changed[0] and not changed[1:].any())


def _has_experts(block: nn.Module, width: int) -> bool:
    """Experts are a list of modules with maps, or a stack of matrices in one tensor."""
    for module in block.modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            if any(map(is_map, module.modules())):
                return True
        elif not isinstance(module, nn.Conv1d):
            shapes = [weight.shape for weight in module.parameters(recurse=False)]
            if any(len(shape) == 3 and min(shape) > 1 and width in shape[1:] for shape in shapes):
                return True
    return False


@contextmanager
def _recording(modules: Iterable[nn.Module]) -> Iterator[list[_Call]]:
    calls: list[_Call] = []
    record: Callable[..., None] = lambda *call: calls.append(_Call(*call))  # noqa: E731
    with ExitStack() as stack:
        for module in dict.fromkeys(modules):
            stack.enter_context(module.register_forward_hook(record, with_kwargs=True))
        yield calls
