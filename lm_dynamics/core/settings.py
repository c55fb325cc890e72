"""The base of every group of settings. Each field is an override, and holds its only default."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from lm_dynamics.core.errors import SettingError

Key = tuple[str, ...]


def _as_targets(value: Any) -> list[Any]:
    entries = [{"_target_": entry} if isinstance(entry, str) else entry for entry in _items(value)]
    if not all(isinstance(e, dict) and isinstance(e.get("_target_"), str) for e in entries):
        raise ValueError("each entry needs a _target_, such as my_file.py:name")
    return entries


Targets = Annotated[tuple[dict[str, Any], ...], BeforeValidator(_as_targets)]
"""Code of the user's own: each entry is a `_target_` with its arguments, or a target alone."""

Several = BeforeValidator(lambda value: () if value is None else _items(value))
"""For a tuple: one value is a list of one, and null is a list of none."""


class Settings(BaseModel):
    """Frozen, checked values, whose errors name the override to change."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        ser_json_inf_nan="constants",  # the arguments of a user's own probe may be infinite
        coerce_numbers_to_str=True,
    )
    section: ClassVar[str] = ""

    def __init__(self, /, **values: Any) -> None:
        values = plain_values(values)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SettingError(self._explain(error, values)) from None

    @field_validator("*", mode="wrap")
    @classmethod
    def _numbers_are_usable(cls, typed: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Pydantic alone would accept true as 1, and integers too large for an array."""
        value = validate(typed)
        numbers = [each for each in _items(value) if type(each) in (int, float)]
        if numbers and any(isinstance(each, bool) for each in _items(typed)):
            raise ValueError("it should be a number, not true or false")
        if any(isinstance(each, int) and each >= 2**64 for each in numbers):
            raise ValueError("it is too large")
        return value

    @classmethod
    def _explain(cls, error: ValidationError, values: dict[str, Any]) -> str:
        problems = error.errors()
        first = problems[0]
        if not first["loc"]:
            return first["msg"].removeprefix("Value error, ")
        key = str(first["loc"][0])
        if key not in cls.model_fields:
            return cls.unknown(key)
        # A field with several allowed types fails once for each. Report the one that was meant.
        failures = [problem for problem in problems if problem["loc"][:1] == (key,)]
        meant = min(failures, key=lambda problem: problem["type"].endswith("_type"))
        reason = meant["msg"].replace("Input should", "it should").removeprefix("Value error, ")
        meaning = " ".join((cls.model_fields[key].description or "").split())
        name = cls._override(key)
        return f"{name}={values.get(key)} cannot be used: {reason}.\n{name}: {meaning}"

    @classmethod
    def unknown(cls, key: str) -> str:
        """What to tell someone who sets `key`, which this group does not have."""
        close = get_close_matches(key, cls.model_fields, n=1)
        names = ", ".join(map(cls._override, close or cls.model_fields))
        cure = f"Did you mean {names}?" if close else f"The settings here are: {names}."
        return f"{cls._override(key)} is not a setting.\n{cure}"

    @classmethod
    def _override(cls, key: str) -> str:
        return f"{cls.section}.{key}" if cls.section else key


def plain_values(value: Any) -> Any:
    """Paths and NumPy's values as Python's own types. Infinity and NaN stay, to be checked."""
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain_values(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, PurePath) else value


def leaves(
    values: dict[str, Any], above: Key = (), empty: bool = False
) -> Iterator[tuple[Key, Any]]:
    """Each value that is not a dict, under the names that lead to it. `empty` counts `{}` too."""
    for name, value in values.items():
        if isinstance(value, dict) and (value or not empty):
            yield from leaves(value, (*above, name), empty)
        else:
            yield (*above, name), value


def flattened(values: dict[str, Any], empty: bool = True) -> dict[str, Any]:
    """The leaves, under the dotted names that override them."""
    return {dotted(key): value for key, value in leaves(values, empty=empty)}


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def overlaps(key: Key, others: Iterable[Key]) -> bool:
    """Whether one of the others is `key`, a group that holds it, or a setting within it."""
    return any(key[: len(other)] == other[: len(key)] for other in others)


def nested(values: dict[Key, Any]) -> dict[str, Any]:
    """The reverse of `leaves`."""
    whole: dict[str, Any] = {}
    for (*above, name), value in values.items():
        within = whole
        for part in above:
            if not isinstance(within.get(part), dict):
                within[part] = {}
            within = within[part]
        within[name] = value
    return whole


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | range) else [value]


Group = TypeVar("Group", bound=Settings)
