"""What W&B gets of the minimal pairs."""

from collections.abc import Iterator

from lm_dynamics.analyses.pairs.control import pair_groups
from lm_dynamics.analyses.pairs.tables import PAIR_ACCURACY, PAIR_CONTROLS, PAIRS
from lm_dynamics.core.results import Tables
from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report.dashboard import metric_key

_CURVES = {
    "Accuracy by task": f"pairs/{PAIR_ACCURACY}/[^/]+(/control_context_free)?",
    "Accuracy by condition": f"pairs/{PAIR_ACCURACY}/[^/]+/(?!control_)[^/]+",
}


def _series(results: Tables) -> Iterator[tuple[int, str, float]]:
    """If the run's probe scored pairs too, these are the ones that were asked for."""
    for step in results.distinct(PAIRS, "step", "accuracy"):
        for column, control in PAIR_CONTROLS.items():
            for group, value in pair_groups(results.rows(PAIRS, step=step), column).items():
                yield step, metric_key("pairs", PAIR_ACCURACY, None, group, control), value


LOGGED = Logged([PAIRS], series=_series, curves={"Minimal pairs": _CURVES})
