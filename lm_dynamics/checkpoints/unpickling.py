"""A pickle reader that builds plain data only. It imports nothing and calls nothing a file names.

`pickle.Unpickler` with a strict `find_class` would still let a few bytes allocate gigabytes (its
memo is an array) or hash a nested tuple for ever, so the opcodes are followed here instead.
"""

import pickletools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

# A million-word vocabulary, stored as both a list and a map, takes about 6 million.
MAX_OPERATIONS = 10_000_000

Builders = Mapping[str, Callable[..., Any]]

_LITERALS = frozenset({
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT",
    "UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8",
    "SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8",
})  # fmt: skip
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MAPPINGS = {"collections.OrderedDict", "collections.Counter", "builtins.dict", "__builtin__.dict"}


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

    `builders` are our own stand-ins for functions that the file names, and `persistent` resolves
    its references to data kept outside the pickle. A malformed pickle raises a built-in error.
    """
    machine = _Machine(builders, persistent)
    for opcode, argument, _ in pickletools.genops(stream):
        machine.spend(1)
        machine.execute(opcode.name, argument)
    return machine.stack.pop()


@dataclass
class _Machine:
    builders: Builders
    persistent: Callable[[Any], Any] | None
    stack: list[Any] = field(default_factory=list)
    marks: list[int] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)
    spent: int = 0

    def spend(self, operations: int) -> None:
        self.spent += operations
        if self.spent > MAX_OPERATIONS:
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
            given = args[0] if args else ()
            self.spend(len(given))  # one long list can be passed again and again
            return _mapping(given.items() if isinstance(given, dict) else given)
        if kind == "_codecs.encode":  # how protocol 2 writes bytes
            self.spend(len(args[0]) // 100)
            return str.encode(args[0], "latin-1")
        if kind.endswith(("._reconstructor", ".__newobj__")):  # an instance, before protocol 2
            return Inert(args[0].kind)
        if kind.endswith(".OptimizedModule") and args:  # what torch.compile wraps a module in
            return args[0]
        return Inert(kind, args)


def _named(module: str, name: str) -> Inert:
    return Inert(".".join([module[:200], name[:200]]))


def _key(value: Any) -> Any:
    """Keys that cannot be hashed quickly, or be made to collide, are of no use to us."""
    plain = isinstance(value, str | bytes) or (isinstance(value, int) and abs(value) < 2**60)
    return value if plain else object()


def _mapping(pairs: Iterable[Any]) -> dict[Any, Any]:
    return {_key(key): value for key, value in pairs}


def _pairs(flat: list[Any]) -> dict[Any, Any]:
    return _mapping(zip(flat[::2], flat[1::2], strict=True))
