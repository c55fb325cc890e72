"""What a set of tables shows, in plain sentences."""

from lm_dynamics.report.contents import sections_of
from lm_dynamics.report.sections import find_in_sections
from lm_dynamics.store.results import Results
from lm_dynamics.store.tables import Tables


def findings(tables: Tables) -> list[str]:
    """The findings of a training run or an analysis, the six headlines first."""
    results = Results(tables)
    return find_in_sections(sections_of(results), results)
