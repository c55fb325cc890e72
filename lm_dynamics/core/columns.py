"""Columns that tables on several subjects have."""

from lm_dynamics.core.schema import Column

STEP = Column("step", int, "how many updates the model had had")
TOKENS = Column("tokens", int, "how many tokens it had trained on; empty if that is not recorded")
LAYER = Column("layer", int, "counted from 0")
# A table says what its units are by which of these three it has. UNIT is of `analysis.site`.
UNIT = Column("unit", int, "counted from 0 within its layer")
HEAD = Column("unit", int, "the head, counted from 0 within its layer, at any `analysis.site`")
DIRECTION = Column("direction", int, "counted from 0 within its layer")
CONTROL_NAME = Column(
    "control", str, "the name of the control that the row belongs to; empty for the real measure"
)


def interval(of: str, prefix: str = "") -> list[Column]:
    ends = {"low": "lower", "high": "upper"}
    return [
        Column(f"{prefix}{end}", float, f"the {word} end of the 95% interval of `{of}`")
        for end, word in ends.items()
    ]
