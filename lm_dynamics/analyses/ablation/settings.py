"""The settings of ablation."""

from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt

from lm_dynamics.core.settings import Settings, Several


class AblationSettings(Settings):
    section: ClassVar[str] = "analysis"

    passages: NonNegativeInt = 100
    """Passages on which groups of units are ablated; 0 skips ablation."""
    passage_tokens: Annotated[int, Field(ge=10)] = 1000
    """The length of each passage."""
    ablation_text: str | None = None
    """The text of the passages, or `held_out`; null means the text that is mapped."""
    ablate: Annotated[tuple[NonNegativeInt, ...], Several] = ()
    """Units of `layer` to ablate together as the group `named`, such as [3,17]. With
    `site=head` they are heads."""
    scored_share: Annotated[float, Field(gt=0, le=1)] = 0.05
    """Ablation scores every final token, and this share of the others, but 20 of a passage at
    least. The `named` group is scored on every token."""
    random_groups: Annotated[int, Field(ge=0, le=10**5)] = 99
    """Fixed random groups of the same size to rank a group among. To pass, it needs 99."""
    matched_groups: Annotated[int, Field(ge=0, le=10**5)] = 20
    """Fixed groups, matched on weight norm, to rank a group among. If 20 or more leave the verdict
    open, further ones are read, up to 99."""
    ranking_tokens: Annotated[int, Field(ge=100)] | None = 4000
    """Groups are ranked on a tenth of the passages, which are cut to this many tokens in all. A
    large softmax is estimated there, and random groups are read only until the group cannot pass.
    null takes none of these shortcuts."""
