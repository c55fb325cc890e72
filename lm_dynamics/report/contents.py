"""Which sections each kind of page has, in order. A new section is one module and one entry."""

from dataclasses import replace

from lm_dynamics.report.results import Results
from lm_dynamics.report.sections import Section
from lm_dynamics.report.topics import concentration, learning, own_probes, taggers

_PROBES = [concentration.SECTION, taggers.SECTION, own_probes.SECTION]
_TRAINING = [learning.SECTION, *_PROBES]
_ANALYSIS = [
    # Only a series of checkpoints is probed, so an analysis without probes lacks nothing.
    *(replace(section, absent="") for section in _PROBES),
]


def sections_of(results: Results) -> list[Section[Results]]:
    return _ANALYSIS if results.kind == "analysis" else _TRAINING
