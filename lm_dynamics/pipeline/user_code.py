"""Finding a user's probe or stage, and running it where it cannot disturb anything else."""

import copy
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lm_dynamics.core.cache import fingerprint
from lm_dynamics.core.errors import SettingError, described
from lm_dynamics.core.randomness import random_streams_kept
from lm_dynamics.models.arithmetic import strict_float32
from lm_dynamics.models.language_model import LanguageModel

_NOT_ARGUMENTS = ("_target_", "_partial_")
_TARGETS = (
    "Check its arguments, and name it as module.name, importable from the working folder, or as "
    "file.py:name."
)


@contextmanager
def users_code(name: str, model: LanguageModel, seed: int) -> Iterator[LanguageModel]:
    """Give the block a copy of the model and random streams of its own, and explain its errors."""
    with torch.inference_mode(False), _seeded(seed, model.network.device):
        network = copy.deepcopy(model.network).eval()
        # cuDNN's recurrent layers have no backward pass in evaluation mode; PyTorch's own have one.
        # `cudnn.flags` would also reset the TF32 settings.
        was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            # `measuring` would cache the weights, and the user's code may edit its copy.
            with torch.no_grad(), strict_float32(network.device):
                yield dataclasses.replace(model, network=network)
        except Exception as error:
            raise SettingError(
                f"the {name} failed with {described(error)}.\nCorrect it, or leave it out."
            ) from error
        finally:
            torch.backends.cudnn.enabled = was_enabled


def load_target(entry: Mapping[str, Any], setting: str, seed: int) -> Any:
    """A class is built with the entry's keyword arguments; a function gets them at each call."""
    with _seeded(seed, torch.device("cpu")), torch.inference_mode(False):
        return build(entry, setting, kind=None)


def build(
    entry: Mapping[str, Any], setting: str, kind: type[Any] | None, *first: Any, **offered: Any
) -> Any:
    """Call `entry`'s `_target_` with its arguments, and with any `offered` ones that it takes."""
    name = str(entry["_target_"])
    # Hydra's users write _partial_ where a call is deferred, which is decided here.
    keywords = {k: built(v, setting) for k, v in entry.items() if k not in _NOT_ARGUMENTS}
    try:
        # The two packages hold the same classes, but a Trainer takes only those of its own.
        target = resolve_target(name.replace("lightning.pytorch.", "pytorch_lightning.", 1))
        if kind is None and not inspect.isclass(target):  # a function, to be called later
            return functools.partial(target, **keywords) if keywords else target
        takes = inspect.signature(target).parameters if offered else ()
        made = target(*first, **{k: v for k, v in offered.items() if k in takes} | keywords)
    except Exception as error:
        raise SettingError(
            f"{setting}: {name} could not be loaded: {described(error)}.\n{_TARGETS}"
        ) from error
    if kind and not isinstance(made, kind):
        raise SettingError(
            f"{setting}: {name} is not a {kind.__name__}.\n"
            f"Name a subclass of {kind.__module__}.{kind.__name__}."
        )
    return made


def built(value: Any, setting: str) -> Any:
    """`value`, with every `_target_` inside it replaced by what that makes."""
    if isinstance(value, list):
        return [built(item, setting) for item in value]
    is_entry = isinstance(value, dict) and "_target_" in value
    return build(value, setting, object) if is_entry else value


def resolve_target(target: str) -> Any:
    file, _, name = target.rpartition(":")
    if not file.endswith(".py"):
        with _importable(Path.cwd()):
            return pkgutil.resolve_name(target)
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"target_{fingerprint(str(path))}", path)
    assert spec is not None and spec.loader is not None  # as for any name that ends in .py
    # Dataclasses look their module up by name.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _importable(path.parent):
        spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise AttributeError(f"{file} defines no {name}")
    return getattr(module, name)


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, which a user's code may draw from, and then put them back."""
    with random_streams_kept(device):
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield
