"""The tables of the ablation of groups, and its part of the summary."""

from dataclasses import replace
from typing import ClassVar

from lm_dynamics.core.columns import LAYER, interval
from lm_dynamics.core.schema import Column, Table
from lm_dynamics.core.summary import Record

GROUP_NAMES = {
    "controller": "controllers",
    "integrator": "integrators",
    "slowest": "slowest units",
    "named": "named units",
}
SCORED = {"all": "all tokens", "final": "sentence-final tokens"}
_ABLATED = [
    Column("group", str, "`controller`, `integrator`, `slowest` or `named`"),
    Column("tokens", str, "which tokens were scored: `all` or `final`"),
]
_DELTA_P = Column("delta_p", float, "the ablated minus the intact probability of the true token")
_DELTA_LOG_P = Column("delta_log_p", float, "the same for its natural logarithm")
ABLATION = Table(
    "ablation.csv",
    "What silencing each group of units costs. Means and intervals are over passages.",
    [
        *_ABLATED,
        _DELTA_P,
        *interval("delta_p", "ci_"),
        _DELTA_LOG_P,
        *interval("delta_log_p", "log_ci_"),
        replace(LAYER, meaning="counted from 0; empty for a group of heads from several layers"),
        Column("size", int, "the number of units in the group"),
        Column("passages", int, "how many passages have such tokens"),
        Column("random_delta_p", float, "`delta_p` with a fresh random group for each passage"),
        *interval("random_delta_p", "random_ci_"),
        Column("random_delta_log_p", float, "`delta_log_p` with those groups"),
        Column("t", float, "Student's t against them; negative if the group hurts more"),
        Column("p", float, "its two-sided p"),
        Column("cohens_d", float, "its effect size"),
        Column("matched_groups", int, "how many norm-matched groups were read"),
        Column("matched_passages", int, "on how many passages, the first, all groups were ranked"),
        Column("subset_delta_p", float, "the group's `delta_p` on the same tokens as theirs"),
        Column("matched_delta_p", float, "the matched groups' mean `delta_p`, from their draws"),
        Column("rank", int, "1 if the group hurts more than every matched one"),
        Column("rank_p", float, "`rank / (matched_groups + 1)`"),
        Column("norm_ratio", float, "the matched groups' mean outgoing norm over the group's"),
        Column("norm_gap", float, "their mean absolute difference, over the layer's deviation"),
        Column(
            "matched_verdict",
            str,
            "whether the effect is more than the size of its weights explains: `hurts more than matched groups`, `no more than matched groups`, `no clear harm` or `inconclusive`",
        ),
        Column("overlap", float, "the mean share of a matched group's units that the group has"),
        Column("is_matched", bool, "false if the group cannot be told apart from its weight size"),
        Column("outgoing_norm", float, "the mean over the group's units"),
        Column("scored_tokens", int, "how many tokens `delta_p` was taken on"),
        Column("fixed_groups", int, "how many fixed random groups of the same size were read"),
        Column("fixed_delta_p", float, "their mean `delta_p`, from their draws"),
        Column("fixed_rank", int, "1 if the group hurts more than every one of them"),
        Column("fixed_p", float, "`fixed_rank / (fixed_groups + 1)`"),
        Column(
            "verdict",
            str,
            "whether the group matters more than others of its size: `hurts more than random groups`, `no more than random groups`, `no clear harm` (it ranks low, but all the passages do not bear that out, or its layer does not help the model) or `inconclusive`",
        ),
    ],
)
ABLATION_DRAWS = Table(
    "ablation_draws.csv",
    "The values that `ablation.csv` was computed from.",
    [
        *_ABLATED,
        Column("kind", str, "`group`, `random` (fresh for each passage), `matched` or `fixed`"),
        Column(
            "draw",
            int,
            "a line of `passages.jsonl`, from 0; or the number of a matched or fixed group, whose values are means over its passages, and estimates if the summary has `ranking_words`",
        ),
        _DELTA_P,
        _DELTA_LOG_P,
        Column("units", str, "the silenced units, separated by spaces; a head is LAYER:HEAD"),
        Column("outgoing_norm", float, "their mean outgoing norm"),
    ],
)

PASSAGES = Table("passages.jsonl", "A line for each ablation passage: the list of its tokens.")
TABLES = [ABLATION, ABLATION_DRAWS, PASSAGES]


class AblationSummary(Record):
    key: ClassVar[str] = "ablation"

    layer: int
    """The layer whose units were silenced. Heads come from all layers, and the two entries below
    that speak of the layer are then of all heads."""
    passages: int
    """How many were read."""
    passage_tokens: int
    """The length of each."""
    warmup_tokens: int | None = None
    """How many tokens were read before each."""
    groups: dict[str, list[int] | list[tuple[int, int]]]
    """The units of each group, by its name. A head is a pair of its layer and its number."""
    dead: int | None = None
    """How many of the layer's units are dead, and so in no random group."""
    model_gain: float | None = None
    """Nats a token by which the model beats a uniform guess."""
    layer_gain: float | None = None
    """Nats a token by which it beats itself with the whole layer silenced."""
    held_at: str | None = None
    """What a silenced unit was held at: `zero` or `mean`."""
    ranking_passages: int | None = None
    """On how many passages the groups were ranked."""
    ranking_tokens: int | None = None
    """The length of each of those."""
    ranking_words: int | None = None
    """From how many words the other groups' softmax was estimated there; `null` if it was exact."""
