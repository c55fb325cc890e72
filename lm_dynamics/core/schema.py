"""How an output file is declared. Writers, readers and the docs all go by the declaration."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, Self

from lm_dynamics.core.errors import DataError, SettingError

if TYPE_CHECKING:  # settings are checked against the analyses' declarations, and need no pandas
    import pandas as pd

_TYPES = {kind.__name__: kind for kind in (int, float, bool, str, list)}
_CURE = "Restore the file, or correct what writes it."
_FILE = re.compile(r"(probes/)?\w[\w-]*\.(csv|jsonl|json|yaml|npz)")


@dataclass(frozen=True)
class Column:
    """A column of a `Table`. Its type is `int`, `float`, `bool`, `str` or, in JSON Lines, `list`.

    >>> cost = lm_dynamics.Column("cost", float, "the rise in loss, in nats")
    """

    name: str
    type: type
    meaning: str
    optional: bool = False
    """Whether a table may lack it."""
    by_layer: bool = False
    """Whether it stands for the optional columns NAME_0, NAME_1 and so on."""

    def __post_init__(self) -> None:
        if self.type not in _TYPES.values():
            raise SettingError(
                f"the column {self.name} has the type {self.type!r}.\n"
                f"Choose from: {', '.join(_TYPES)}."
            )

    @property
    def is_required(self) -> bool:
        return not (self.optional or self.by_layer)

    def among(self, names: Sequence[Any]) -> list[str]:
        """The names that this column stands for."""
        if not self.by_layer:
            return [self.name] * names.count(self.name)
        pattern = re.escape(self.name) + r"_\d+"
        return [name for name in names if re.fullmatch(pattern, str(name))]


@dataclass(frozen=True)
class Table:
    """One file of an output folder. Its suffix says how it is stored.

    A `.csv` or `.jsonl` file with columns is a DataFrame, a `.jsonl` file without any is a list,
    a `.json` or `.yaml` file is a dict, and an `.npz` file is a dict of arrays.

    >>> columns = [Column("unit", int, "counted from 0"), Column("cost", float, "in nats")]
    >>> costs = lm_dynamics.Table("costs.csv", "What silencing each unit costs.", columns)
    """

    file: str
    about: str
    columns: Sequence[Column] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", tuple(self.columns))
        if not _FILE.fullmatch(self.file):
            raise SettingError(
                f"a table cannot be stored as {self.file!r}.\n"
                "Name a file, with no folder, that ends in .csv, .jsonl, .json, .yaml or .npz."
            )
        is_declared = all(isinstance(column, Column) for column in self.columns)
        if not is_declared or (self.file.endswith(".csv") and not self.columns):
            raise SettingError(
                f"the columns of {self.file} are not declared.\n"
                "Pass a list of them, each as Column(name, type, meaning)."
            )

    @property
    def name(self) -> str:
        """The name that `Results` gives it: the file's name without its suffix."""
        return PurePosixPath(self.file).stem

    @property
    def names(self) -> list[str]:
        """The names of the columns that it always has."""
        return [c.name for c in self.columns if c.is_required]

    def conform(self, content: Any) -> Any:
        """What a writer gives, as a DataFrame with exactly the declared columns, in their order."""
        from pandas import DataFrame

        if not self.columns:
            return content
        given = list(rows := self.checked(DataFrame(content)))
        declared = [name for column in self.columns for name in column.among(given)]
        if extra := [name for name in given if name not in declared]:
            raise DataError(
                f"{self.file} was given the column {extra[0]!r}, which it does not declare.\n"
                "Declare it, or leave it out."
            )
        return rows[declared]

    def checked(self, rows: "pd.DataFrame", where: object = None) -> "pd.DataFrame":
        """`rows`, if they have every declared column, and numbers where numbers are declared."""
        from pandas.api.types import is_numeric_dtype

        if not len(rows):
            lacking = {c.name: c.type for c in self.columns if c.is_required and c.name not in rows}
            types = {name: object if kind is list else kind for name, kind in lacking.items()}
            return rows.reindex(columns=list(dict.fromkeys([*self.names, *rows]))).astype(types)
        where = where or self.file
        if missing := [name for name in self.names if name not in rows]:
            raise self.lacks(missing[0], where)
        others = [name for name, dtype in rows.dtypes.items() if not is_numeric_dtype(dtype)]
        for name in self.of_type(others, int, float):
            if rows[name].notna().any():
                raise DataError(f"the column {name!r} of {where} must hold numbers.\n{_CURE}")
        return rows

    def lacks(self, column: str, where: object = None) -> DataError:
        return DataError(f"{where or self.file} lacks the column {column!r}.\n{_CURE}")

    def of_type(self, names: Iterable[Any], *types: type) -> list[str]:
        """Those of `names` that are declared with one of `types`."""
        listed = list(names)
        return [name for c in self.columns if c.type in types for name in c.among(listed)]

    def describe(self) -> dict[str, Any]:
        """The declaration as plain values, which summary.json keeps for a user's table."""
        columns = [vars(column) | {"type": column.type.__name__} for column in self.columns]
        return {"file": self.file, "about": self.about, "columns": columns}

    @classmethod
    def from_description(cls, described: Mapping[str, Any]) -> Self:
        try:
            columns = [Column(**c | {"type": _TYPES[c["type"]]}) for c in described["columns"]]
            return cls(described["file"], described["about"], columns)
        except (KeyError, TypeError) as error:
            raise DataError(
                "`custom_tables` in summary.json does not declare a table.\n"
                "Restore the file, or repeat the command that wrote it."
            ) from error
