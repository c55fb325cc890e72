"""Which sections each kind of page has, in order. A new section is one module and one entry."""

from dataclasses import replace

from lm_dynamics.report.sections import Section
from lm_dynamics.report.topics import (
    ablation,
    claims,
    compared,
    concentration,
    conditions,
    connectivity,
    learning,
    over_training,
    own_probes,
    taggers,
    timescales,
    two_models,
)
from lm_dynamics.store.results import Results

_PROBES = [concentration.SECTION, taggers.SECTION]
_TRAINING = [learning.SECTION, *_PROBES, own_probes.SECTION, claims.SECTION]
_ANALYSIS = [
    timescales.SECTION,
    connectivity.SECTION,
    ablation.SECTION,
    conditions.SECTION,
    over_training.SECTION,
    two_models.SETTLING,
    two_models.SECTION,
    # Only a series of checkpoints is probed, so an analysis without probes lacks nothing.
    *(replace(section, absent="", headlines=0) for section in _PROBES),
    own_probes.SECTION,
    claims.SECTION,
]
COMPARISON = [compared.RUNS, compared.TRAINING, compared.ANALYSES, claims.SECTION]


def sections_of(results: Results) -> list[Section[Results]]:
    return _ANALYSIS if results.kind == "analysis" else _TRAINING
