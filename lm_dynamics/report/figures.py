"""Every figure that a set of tables supports."""

from matplotlib.figure import Figure

from lm_dynamics.report.contents import sections_of
from lm_dynamics.report.sections import draw_sections
from lm_dynamics.store.results import Results
from lm_dynamics.store.tables import Tables


def draw_figures(tables: Tables) -> dict[str, Figure]:
    """The figures of a training run or an analysis, by name. Nothing is written.

    Example:
        figures = draw_figures(lm_dynamics.analyze(model, "novel.txt"))
        figures["timescale_distribution"].savefig("timescales.pdf")
    """
    results = Results(tables)
    return draw_sections(sections_of(results), results)
