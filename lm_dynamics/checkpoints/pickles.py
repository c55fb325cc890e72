"""Reading other people's pickles and `torch.save` files without running anything in them.

`torch.load(weights_only=True)` refuses a pickled module whose class is not installed, any module
from before torch 1.6, and pickle protocol 4. `pickle.Unpickler` with a strict `find_class` would
still let a few bytes allocate gigabytes. So the opcodes are followed here, and build plain data
only. A tensor is a view of the mapped file, so only the weights that are used take up memory.
"""

import io
import math
import mmap
import pickletools
import re
import struct
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm_dynamics.core.errors import CheckpointError

# A million-word vocabulary, stored as both a list and a map, takes about 6 million.
MAX_OPERATIONS = 10_000_000
MAX_EXPANSION = 16  # tensors may add up to this many times the file's size, as they can share data

Builders = Mapping[str, Callable[..., Any]]

_LITERALS = frozenset({
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT",
    "UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8",
    "SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8",
})  # fmt: skip
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MAPPINGS = {"collections.OrderedDict", "collections.Counter", "builtins.dict", "__builtin__.dict"}

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "UntypedStorage": torch.uint8,
}
_BIG_ENDIAN = "it was written on a big-endian machine.\nSave it again with PyTorch 2.1 or later."
_PRINTED = re.compile(r"\('(module|storage)', <class '([^']+)'>(?:, '(\w+)', '[\w:]+', (\d+))?")


@dataclass(eq=False, repr=False, slots=True)
class Inert:
    """Stands for a class or function that the file names, or for what calling it would return."""

    kind: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)


def unpickle(
    stream: Any, builders: Builders, persistent: Callable[[Any], Any] | None = None
) -> Any:
    """The next pickle in `stream`, whose `read` must return no more than there is.

    `builders` are our own replacements for functions that the file names, and `persistent` resolves
    its references to data kept outside the pickle. A malformed pickle raises a built-in error.
    """
    interpreter = _Interpreter(builders, persistent)
    for opcode, argument, _ in pickletools.genops(stream):
        interpreter.count(1)
        interpreter.execute(opcode.name, argument)
    return interpreter.stack.pop()


@dataclass
class _Interpreter:
    builders: Builders
    persistent: Callable[[Any], Any] | None
    stack: list[Any] = field(default_factory=list)
    marks: list[int] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)
    operations_done: int = 0

    def count(self, operations: int) -> None:
        self.operations_done += operations
        if self.operations_done > MAX_OPERATIONS:
            raise ValueError(f"its pickle takes more than {MAX_OPERATIONS:,} operations")

    def take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def take_marked(self) -> list[Any]:
        return self.take(len(self.stack) - self.marks.pop())

    def execute(self, name: str, argument: Any) -> None:
        """Follow an opcode that rearranges or fills what is there, or push what it makes."""
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self.memo[_key(argument)] = self.stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "MARK":
                self.marks.append(len(self.stack))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self.take(1) if name == "APPEND" else self.take_marked()
                target = self.stack[-1]
                list.extend(target.items if isinstance(target, Inert) else target, items)
            case "SETITEM" | "SETITEMS":
                pairs = _pairs(self.take(2) if name == "SETITEM" else self.take_marked())
                target = self.stack[-1]
                dict.update(target.entries if isinstance(target, Inert) else target, pairs)
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Inert):
                    self.stack[-1].state = state
            case "POP" if not self.marks or self.marks[-1] < len(self.stack):
                self.stack.pop()
            case "POP" | "POP_MARK":
                self.take_marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                self.stack.append(argument if name in _LITERALS else self.make(name, argument))

    def make(self, name: str, argument: Any) -> Any:
        match name:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self.memo[argument]
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                return _CONSTANTS[name]
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                # Python 2's bytes, which pickletools hands over as Latin-1.
                return argument.encode("latin-1").decode("utf-8", "backslashreplace")
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.take(int(name[-1])))
            case "TUPLE":
                return tuple(self.take_marked())
            case "EMPTY_LIST" | "LIST":
                return self.take_marked() if name == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return _pairs(self.take_marked() if name == "DICT" else [])
            case "EMPTY_SET" | "FROZENSET":
                return Inert("builtins.set", items=self.take_marked() if name[0] == "F" else [])
            case "DUP":
                return self.stack[-1]
            case "GLOBAL":
                return _named(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _named(*self.take(2))
            case "REDUCE" | "NEWOBJ":
                return self.call(*self.take(2))
            case "NEWOBJ_EX":
                return self.call(*self.take(3)[:2])
            case "INST":
                return self.call(_named(*argument.split(" ", 1)), tuple(self.take_marked()))
            case "OBJ":
                function, *args = self.take_marked()
                return self.call(function, tuple(args))
            case "BINPERSID" if self.persistent:
                return self.persistent(self.stack.pop())
            case "PERSID" if self.persistent:
                return self.persistent(argument)
        raise ValueError(f"its pickle uses the opcode {name}")

    def call(self, function: Inert, args: tuple[Any, ...]) -> Any:
        kind = function.kind
        if not isinstance(args, tuple):
            raise TypeError(f"the arguments of {kind} are not a tuple")
        if kind in self.builders:
            return self.builders[kind](*args)
        if kind == "collections.defaultdict":
            return {}
        if kind in _MAPPINGS:
            items = args[0] if args else ()
            self.count(len(items))  # one long list can be passed again and again
            return _mapping(items.items() if isinstance(items, dict) else items)
        if kind == "_codecs.encode":  # how protocol 2 writes bytes
            self.count(len(args[0]) // 100)
            return str.encode(args[0], "latin-1")
        if kind.endswith(("._reconstructor", ".__newobj__")):  # an instance, before protocol 2
            return Inert(args[0].kind)
        if kind.endswith(".OptimizedModule") and args:  # what torch.compile wraps a module in
            return args[0]
        return Inert(kind, args)


def _named(module: str, name: str) -> Inert:
    return Inert(".".join([module[:200], name[:200]]))


def _key(value: Any) -> Any:
    """Replace a key that is slow to hash or can be made to collide. No weight has such a name."""
    plain = isinstance(value, str | bytes) or (isinstance(value, int) and abs(value) < 2**60)
    return value if plain else object()


def _mapping(pairs: Iterable[Any]) -> dict[Any, Any]:
    return {_key(key): value for key, value in pairs}


def _pairs(flat: list[Any]) -> dict[Any, Any]:
    return _mapping(zip(flat[::2], flat[1::2], strict=True))


@dataclass(eq=False)
class _Storage:
    dtype: torch.dtype
    size: int  # in elements
    data: Tensor | None = None

    def fill(self, file: Tensor, start: int, end: int) -> int:
        """Take this storage's elements from the file's bytes, and say where they end."""
        length = self.size * self.dtype.itemsize
        if not 0 <= length <= min(end, len(file)) - start:
            raise ValueError(f"a tensor claims {length:,} bytes, more than the file has for it")
        raw = file[start : start + length]
        self.data = (raw.clone() if start % self.dtype.itemsize else raw).view(self.dtype)
        return start + length


@dataclass(frozen=True)
class _Reference:
    storage: _Storage
    offset: int  # torch 0.3 saved slices of one storage as storages


class _Tensors:
    """Hands the unpickler empty tensors, and fills them once the storages have been found."""

    def __init__(self) -> None:
        self.storages: dict[str, _Storage] = {}
        self.pending: list[tuple[Tensor, _Reference, int, tuple[int, ...], tuple[int, ...]]] = []
        self.builders: Builders = {
            "torch.Size": lambda sizes: sizes,
            "torch._utils._rebuild_tensor": self.defer,
            "torch._utils._rebuild_tensor_v2": self.defer,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._tensor._rebuild_from_type": self.defer_subclass,
            "torch._tensor._rebuild_from_type_v2": self.defer_subclass,
        }

    def persistent(self, reference: Any) -> Any:
        if isinstance(reference, str) and (printed := _PRINTED.match(reference)):  # protocol 0
            reference = (printed[1], Inert(printed[2]), printed[3], None, int(printed[4] or 0))
        if reference[0] == "module":  # a class, with source code that we do not need
            return reference[1]
        _, kind, key, _device, size, *view = reference
        name = kind.kind.rpartition(".")[2]
        if name not in DTYPES:
            raise CheckpointError(
                f"it holds a {name}, and only plain floating-point weights can be analysed.\n"
                "Save the model as it was before quantisation."
            )
        if not isinstance(key, str | int):
            raise TypeError("a storage has no name")
        storage = self.storages.setdefault(str(key), _Storage(DTYPES[name], _count(size)))
        return _Reference(storage, _count(view[0][1]) if view and view[0] else 0)

    def defer(self, source: Any, offset: int, shape: Any, stride: Any, *_: Any) -> Tensor:
        tensor = torch.empty(0, device="cpu")
        if source is not None:  # an empty tensor once had no storage
            if max(len(shape), len(stride)) > 8:
                raise ValueError("a tensor has more than 8 axes")
            layout = tuple(map(_count, shape)), tuple(map(_count, stride))
            self.pending.append((tensor, source, _count(offset), *layout))
        return tensor

    def defer_subclass(self, rebuild: Inert, _kind: Any, args: Any, _state: Any) -> Any:
        plain = rebuild.kind.endswith("._rebuild_tensor_v2")
        return self.defer(*args) if plain else Inert(rebuild.kind)

    def fill(self) -> None:
        for tensor, reference, offset, shape, stride in self.pending:
            data, start = reference.storage.data, reference.offset + offset
            if data is None:
                raise ValueError("a tensor's data is missing")
            if 0 in shape:
                continue
            last = start + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
            # An expanded tensor repeats its elements; a state of a few thousand zeros may.
            if last >= len(data) or math.prod(shape) > max(len(data), 2**20):
                raise ValueError(f"a tensor of shape {shape} claims more bytes than the file has")
            tensor.data = data[start:].as_strided(shape, stride)


def read_zip(path: Path) -> Any:
    """The format of torch 1.6 and later."""
    file, tensors = _mapped(path), _Tensors()
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        _check_members(members, len(file))
        verify_checksums(archive)
    spans = {name: _span(file, member) for name, member in members.items()}
    if "byteorder" in spans and file[slice(*spans["byteorder"])] == b"big":
        raise CheckpointError(_BIG_ENDIAN)
    pickled = io.BytesIO(file[slice(*spans["data.pkl"])])
    content = unpickle(pickled, tensors.builders, tensors.persistent)
    for key, storage in tensors.storages.items():
        storage.fill(_as_bytes(file), *spans[f"data/{key}"])
    tensors.fill()
    return content


def read_pickles(path: Path) -> Any:
    """The format before torch 1.6, or an ordinary pickle, with or without tensors."""
    stream, tensors = _mapped(path), _Tensors()
    embedded: dict[bytes, Any] = {}

    def load_embedded(data: bytes) -> Any:
        """`pickle.dump` writes each storage as a whole file of the old format."""
        if bytes(data) not in embedded:
            inner = io.BytesIO(data)
            unpickle(inner, {})
            embedded[data] = _read_legacy(inner, _as_bytes(bytearray(data)))
        return embedded[data]

    first = unpickle(stream, {**tensors.builders, "torch.storage._load_from_bytes": load_embedded})
    if isinstance(first, int) and first == LEGACY_MAGIC:
        return _read_legacy(stream, _as_bytes(stream))
    tensors.fill()
    return first


def _read_legacy(stream: Any, file: Tensor) -> Any:
    """After the magic number: a version, the machine, the content, storage names, storages."""
    tensors = _Tensors()
    unpickle(stream, {})
    if not unpickle(stream, {})["little_endian"]:
        raise CheckpointError(_BIG_ENDIAN)
    content = unpickle(stream, tensors.builders, tensors.persistent)
    keys, position = unpickle(stream, {}), stream.tell()
    for key in keys:
        storage = tensors.storages[key if isinstance(key, str) else ""]
        header = file[position : position + 8].numpy().tobytes()
        if int.from_bytes(header, "little") != storage.size:
            raise ValueError(f"a tensor claims {storage.size:,} values that the file does not have")
        position = storage.fill(file, position + 8, len(file))
    tensors.fill()
    return content


def _check_members(members: dict[str, zipfile.ZipInfo], file_size: int) -> None:
    if "constants.pkl" in members:
        raise CheckpointError(
            "it is a TorchScript program, whose code we do not run.\n"
            "Save its weights instead: torch.save(torch.jit.load(PATH).state_dict(), NEW_PATH)"
        )
    if "data.pkl" not in members or any(member.compress_type for member in members.values()):
        raise CheckpointError(
            "it is a zip archive, but not one that torch.save wrote.\n"
            "Unpack it and pass the checkpoint inside."
        )
    if sum(member.file_size for member in members.values()) > file_size:
        raise ValueError("its parts claim more bytes than the file has")


def verify_checksums(archive: zipfile.ZipFile) -> None:
    """Nothing else would show a flipped bit in a weight. Torch can be told to write no sums."""
    if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
        raise ValueError(f"the checksum of {damaged} is wrong")


def refuse_expansion(claimed: int, file_size: int) -> None:
    if claimed > MAX_EXPANSION * file_size + 2**23:
        raise CheckpointError(
            f"its tensors claim {claimed:,} bytes, far more than the file has.\n"
            "It is damaged: copy or download it again."
        )


def _span(file: mmap.mmap, member: zipfile.ZipInfo) -> tuple[int, int]:
    """Its data follow a header, whose last four bytes give the lengths of its name and padding."""
    header_end = _count(member.header_offset) + 30
    start = header_end + sum(struct.unpack("<HH", file[header_end - 4 : header_end]))
    return start, start + member.file_size


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _as_bytes(buffer: mmap.mmap | bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _count(value: Any) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise ValueError("a tensor has an impossible size or offset")
    return value
