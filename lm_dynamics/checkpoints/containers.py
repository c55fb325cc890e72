"""From a file, whatever its name, to the plain data and tensors in it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lm_dynamics.checkpoints.torch_files import UnsupportedError, read_pickles, read_zip
from lm_dynamics.errors import CheckpointError
from lm_dynamics.store.downloads import is_web_page

_UNPACK = "is compressed.\nUnpack it and pass the file inside."
_OTHER_FILES = {
    b"version https://git-lfs": (
        "is a Git LFS pointer, not the file itself.\nRun `git lfs pull` in its repository."
    ),
    b"\x1f\x8b": _UNPACK,
    b"BZh9": _UNPACK,
    b"\xfd7zXZ": _UNPACK,
    b"\x89HDF": "is an HDF5 file, as Keras writes.\nConvert its weights to a PyTorch state dict.",
}


def read_file(path: Path) -> Any:
    """What `torch.save`, `pickle.dump` or safetensors wrote, with `Inert` in place of objects."""
    try:
        refuse_stand_in(path)
        with path.open("rb") as file:
            reader = _reader(file.read(512))
        return reader(path)
    except CheckpointError:
        raise
    except UnsupportedError as error:
        raise CheckpointError(f"{path} {error}") from error
    except (PermissionError, FileNotFoundError) as error:
        raise CheckpointError(f"{path} cannot be opened: {error.strerror}.") from error
    except Exception as error:  # a damaged file can make a parser fail in any way
        raise CheckpointError(
            f"{path} is truncated, damaged or not a checkpoint ({error!s:.200}).\n"
            "Copy or download it again, and compare its size with the original's."
        ) from error


def refuse_stand_in(path: Path) -> None:
    """Refuse what people end up with in place of the file that they meant to fetch."""
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise CheckpointError(f"{path} is empty.\nCopy or download it again.")
    if is_web_page(path):
        raise CheckpointError(
            f"{path} is an HTML page, probably a server's error or sign-in page.\n"
            "Download the file again, from its direct link."
        )
    for signature, problem in _OTHER_FILES.items():
        # A safetensors file starts with a length, which may be any two bytes.
        if start.startswith(signature) and not _is_safetensors(start):
            raise CheckpointError(f"{path} {problem}")


def _reader(start: bytes) -> Callable[[Path], Any]:
    if start.startswith(b"PK\x03\x04"):
        return read_zip
    if _is_safetensors(start):
        return _read_safetensors
    if start[257:262] == b"ustar":
        raise UnsupportedError(
            "is a tar archive.\nUnpack it and pass the checkpoint inside; "
            "if PyTorch 0.1 wrote it, save it again with a later one."
        )
    return read_pickles


def _is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, framework="pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        metadata = file.metadata() or {}
    # `save_model` stores one of two tied weights, and notes the other's name.
    return tensors | {name: tensors.get(value, value) for name, value in metadata.items()}
