"""The base of every group of settings. A group's fields are its overrides and its only defaults."""

from difflib import get_close_matches
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from lm_dynamics.errors import SettingError


class Settings(BaseModel):
    """Frozen, checked values, whose errors name the override to change."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )
    section: ClassVar[str] = ""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SettingError(self._explain(error, values)) from None

    @classmethod
    def _explain(cls, error: ValidationError, values: dict[str, Any]) -> str:
        problems = error.errors()
        first = problems[0]
        if not first["loc"]:
            return first["msg"].removeprefix("Value error, ")
        key = str(first["loc"][0])
        if key not in cls.model_fields:
            return cls.unknown(key)
        # A field with several allowed types fails once for each.
        reasons = dict.fromkeys(p["msg"] for p in problems if p["loc"][:1] == (key,))
        reason = (
            "; ".join(reasons).replace("Input should", "it should").replace("Value error, ", "")
        )
        meaning = " ".join((cls.model_fields[key].description or "").split())
        name = cls._override(key)
        return f"{name}={values.get(key)} cannot be used: {reason}.\n{name}: {meaning}"

    @classmethod
    def unknown(cls, key: str) -> str:
        """What to tell someone who sets `key`, which this group does not have."""
        close = get_close_matches(key, cls.model_fields, n=1)
        cure = (
            f"Did you mean {cls._override(close[0])}?"
            if close
            else f"The settings here are: {', '.join(map(cls._override, cls.model_fields))}."
        )
        return f"{cls._override(key)} is not a setting.\n{cure}"

    @classmethod
    def _override(cls, key: str) -> str:
        return f"{cls.section}.{key}" if cls.section else key
