"""Making a `transformers` model plain: it computes the same, without what served its training.

A plain model holds all its weights in its own layers, never changes them, and runs in float32 on
any device. So `save_pretrained` writes all that it is.
"""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lm_dynamics.core.errors import CheckpointError, LMDynamicsError, missing_extra

_OUTPUTS = ("output_hidden_states", "output_router_logits")  # further outputs, never read
CHECK = "Check the name and the files, and that transformers loads them."
MERGE_CURE = "Use an adapter that can be merged into the weights, such as LoRA."

_FORWARDS = ("forward", "_old_forward", "_original_forward")  # Accelerate keeps the last two
_PLACEMENT = ("_hf_hook", "hf_device_map", "to", "cuda")  # what Accelerate adds to place weights
_ATTENTION_KERNELS = ("eager", "sdpa", "flash", "flex", "kernels")


def imported(what: str) -> Any:
    """The library. `what` is the thing that needs it."""
    # Some architectures otherwise fetch compiled kernels from the hub, and run them.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    with missing_extra("hf", what):
        import transformers
    return transformers


@contextmanager
def explained(
    failure: str, cure: str = CHECK, kind: type[LMDynamicsError] = CheckpointError
) -> Iterator[None]:
    """Silence the library's own reports and progress bars, and turn its errors into ours."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except LMDynamicsError:
        raise
    except Exception as error:  # its readers raise errors of many kinds
        cause = re.sub(r":\s+", ": ", str(error).strip()).split("\n")[0]  # a heading is not enough
        raise kind(f"{failure}: {cause}\n{cure}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def float_copy(model: Any) -> Any:
    """A float32 copy on the CPU, made without a second copy on the model's own device.

    It is not compiled, and has neither Accelerate's hooks nor its mixed precision.
    """
    modules = [module for module in model.modules() if "_orig_mod" not in module._modules]
    offloaded = dict(pair for module in modules for pair in _offloaded(module))
    copies: dict[int, Any] = {
        id(value): None
        for module in modules
        for name, value in vars(module).items()
        if name in (*_FORWARDS, *_PLACEMENT)
    }
    forwards = [_replaced_forward(module) for module in modules]
    with torch.inference_mode(False):
        for tensor in (*model.parameters(), *model.buffers()):
            values = offloaded.get(tensor, tensor)
            if values.is_meta:
                raise CheckpointError(
                    "some of its weights are on the meta device, and have no values.\n"
                    "Load its weights first, or pass the folder that they are saved in."
                )
            dtype = torch.float32 if values.is_floating_point() else values.dtype
            moved = values.detach().to("cpu", dtype, copy=True)
            copies[id(tensor)] = nn.Parameter(moved) if isinstance(tensor, nn.Parameter) else moved
        for value in (value for module in modules for value in vars(module).values()):
            if isinstance(value, Tensor) and not value.is_leaf:  # left by the last training step
                copies[id(value)] = value.detach().to("cpu", torch.float32, copy=True)
        copied = copy.deepcopy(model, copies)
    for module, forward in zip(modules, forwards, strict=True):
        twin = copies[id(module)]
        for name in (*_FORWARDS, *_PLACEMENT):
            vars(twin).pop(name, None)
        if forward:
            twin.forward = forward.__get__(twin)
        for name, child in twin._modules.items():
            twin._modules[name] = getattr(child, "_modules", {}).get("_orig_mod", child)
    if offloaded and _is_declared_tied(copied):  # offloading gives each layer a tensor of its own
        embedding, decoder = copied.get_input_embeddings(), copied.get_output_embeddings()
        if torch.equal(embedding.weight, decoder.weight):
            decoder.weight = embedding.weight
    return copied


def make_plain(model: Any) -> None:
    """Change our own copy in place."""
    for module in model.modules():
        if getattr(module, "layers_are_rescaled", False):
            module.train()._rescale_layers()
        if type(module).__name__.endswith("FlashAttention2"):  # as GPT-Neo chooses its attention
            module.__class__ = type(module).__mro__[1]
    for config in _configs(model.config):
        vars(config).update({name: False for name in _OUTPUTS if hasattr(config, name)})
        config.output_attentions, config.return_dict = False, True
        # To suit float16, RWKV otherwise divides its weights in place when it is evaluated.
        if hasattr(config, "rescale_every"):
            config.rescale_every = 0
    chosen = model.config._attn_implementation or "eager"
    if any(kernel in chosen for kernel in _ATTENTION_KERNELS):  # else it is the user's own function
        model.config._attn_implementation = "sdpa" if model._supports_sdpa else "eager"
    model.eval()
    if any(map(_is_adapter, model.modules())):
        _merge_adapters(model)
    if _is_declared_tied(model):
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        for config in () if tied else _configs(model.config):
            config.tie_word_embeddings = False


def _offloaded(module: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor that Accelerate keeps elsewhere until the module runs, with its values."""
    outer = vars(module).get("_hf_hook")
    for hook in getattr(outer, "hooks", [outer]):
        if getattr(hook, "offload", False):
            within = {"recurse": hook.place_submodules}
            tensors = *module.named_parameters(**within), *module.named_buffers(**within)
            yield from ((x, hook.weights_map[name]) for name, x in tensors if x.is_meta)


def _replaced_forward(module: nn.Module) -> Any:
    """The function that the module runs in place of its class's `forward`, if it is no wrapper."""
    forward = None
    for name in filter(vars(module).__contains__, _FORWARDS):
        forward = vars(module)[name]
        while hasattr(forward, "_torchdynamo_orig_callable"):
            forward = forward._torchdynamo_orig_callable
        if getattr(forward, "__func__", forward) is type(module).forward:
            return None
    if forward is not None and getattr(forward, "__self__", None) is not module:
        raise CheckpointError(
            f"the `forward` of its {type(module).__name__} was replaced by a function that is no "
            "method of it, so a copy would still run the original's weights.\n"
            "Remove that function, or bind it with types.MethodType."
        )
    return forward and forward.__func__


@torch.no_grad()
def _merge_adapters(model: Any) -> None:
    """Add PEFT's active adapters to the weights, and check that the logits stay as they were."""
    ids = torch.arange(2, 10)[None]
    before = model(input_ids=ids, use_cache=False).logits
    embedding, decoder = model.get_input_embeddings(), model.get_output_embeddings()
    if decoder is not None and (_is_adapter(embedding) or _is_adapter(decoder)):
        shared = set(embedding.parameters())  # an adapter on one must not reach the other
        for layer in decoder.modules():
            if layer._parameters.get("weight") in shared:
                layer.weight = nn.Parameter(layer.weight.clone())
    try:
        _merge_within(model)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"its adapter cannot be merged ({error}).\n{MERGE_CURE}") from error
    vars(model).pop("peft_config", None)
    model._hf_peft_config_loaded = False
    change = (model(input_ids=ids, use_cache=False).logits - before).abs().max()
    if any(map(_is_adapter, model.modules())) or change > 1e-3 * before.abs().max():
        raise CheckpointError(f"its adapter does more than change its weights.\n{MERGE_CURE}")


def _merge_within(parent: nn.Module) -> None:
    layer: Any
    for name, layer in list(parent.named_children()):
        if _is_adapter(layer) and hasattr(layer, "unload_and_optionally_merge_module"):
            is_active = not layer.disable_adapters
            layer = layer.unload_and_optionally_merge_module(is_active, False, None)
        elif _is_adapter(layer) and hasattr(layer, "base_layer"):
            if not layer.disable_adapters and not layer.merged:
                layer.merge()
            layer = layer.get_base_layer()
        setattr(parent, name, layer)
        _merge_within(layer)


def _is_adapter(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _is_declared_tied(model: Any) -> bool:
    declared = any(getattr(each, "tie_word_embeddings", False) for each in _configs(model.config))
    return declared and model.get_output_embeddings() is not None


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            yield from _configs(part)
