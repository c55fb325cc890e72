"""Projections, controllers and integrators in a comparison of folders."""

from collections.abc import Callable

from lm_dynamics.analyses.connectivity.tables import ConnectivitySummary
from lm_dynamics.analyses.timescales.maps import correlation_row
from lm_dynamics.report.pools import ANALYSED, Compared, Headlines, Reading
from lm_dynamics.report.wording import figures, signed


def _entry(of: Callable[[ConnectivitySummary], float]) -> Reading:
    return lambda run: of(wiring) if (wiring := run.record(ConnectivitySummary)) else None


_z = _entry(lambda wiring: wiring.z)
_HEADLINES: Headlines = {
    "z": (_z, figures),
    "strong projections": (_entry(lambda wiring: wiring.strong_projections), figures),
    "their r with timescale": (
        lambda run: correlation_row(run, "strong_projections", "timescale").get("r"),
        signed,
    ),
    "controllers": (_entry(lambda wiring: len(wiring.controllers)), figures),
    "integrators": (_entry(lambda wiring: len(wiring.integrators)), figures),
}
_OTHER_Z = "use different z (set analysis.z): their projections and controllers"
SECTIONS = [Compared(ANALYSED, headlines=_HEADLINES, must_agree={_OTHER_Z: _z})]
