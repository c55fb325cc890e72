"""What the analyses declare, by name. A name that none of them declares is not measured."""

from math import nan

import pandas as pd

from lm_dynamics.analyses import ANALYSES
from lm_dynamics.core.findings import Course
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.analysis import imported
from lm_dynamics.pipeline.claims import NGRAM, ClaimPart, Followed, Gate

_DECLARED = [NGRAM, *(each for analysis in ANALYSES for each in imported(analysis.claims))]
# The order of gates.csv. Any other gate follows these.
_FIRST = (NGRAM.name, "gate-cut", "gate-topic", "gate-long", "gate-simple", "gate-distractor")
_GATES = {each.name: each for each in _DECLARED if isinstance(each, Gate)}
GATES = {name: _GATES[name] for name in (*_FIRST, *_GATES) if name in _GATES}
PARTS = [each for each in _DECLARED if isinstance(each, ClaimPart)]
TABLES = {table.file: table for analysis in ANALYSES for table in analysis.tables}


def followed(name: str) -> Followed:
    measures = (each for each in _DECLARED if isinstance(each, Followed) and each.name == name)
    return next(measures, Followed(name, lambda _: pd.Series(dtype=float), lambda _: nan))


def course(analysis: str, name: str, run: Tables) -> Course:
    sections = (s for each in ANALYSES if each.name == analysis for s in imported(each.sections))
    courses = (each for section in sections for each in section.courses(run) if each.name == name)
    return next(courses, Course(name, pd.Series(dtype=float), None))
