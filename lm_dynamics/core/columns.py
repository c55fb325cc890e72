"""Columns that tables on several subjects have."""

from lm_dynamics.core.schema import Column

STEP = Column("step", int, "how many updates the model had had")
TOKENS = Column("tokens", int, "how many tokens it had trained on; empty if that is not recorded")
LAYER = Column("layer", int, "counted from 0")
UNIT = Column("unit", int, "counted from 0 within its layer")
CONTROL_NAME = Column(
    "control", str, "the name of the control that the row belongs to; empty for the real measure"
)


def interval(of: str, prefix: str = "") -> list[Column]:
    ends = {"low": "lower", "high": "upper"}
    return [
        Column(f"{prefix}{end}", float, f"the {word} end of the 95% interval of `{of}`")
        for end, word in ends.items()
    ]
