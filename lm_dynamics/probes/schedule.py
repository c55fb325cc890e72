"""When a run is probed."""

from collections.abc import Iterable

import numpy as np

from lm_dynamics.errors import warn
from lm_dynamics.probes.settings import ProbeSettings

_UNREACHED = "probes.steps goes beyond the end of the run"


def probe_steps(max_steps: int, settings: ProbeSettings) -> list[int]:
    """Step 0, log-spaced steps through the first tenth of the run, then every tenth.

    What is learned first needs the early steps; what keeps rising needs the late ones.
    """
    if settings.steps is not None:
        warn_of_unreached(settings.steps, max_steps)
        return sorted({step for step in settings.steps if step <= max_steps})
    early = np.geomspace(1, max(max_steps / 10, 1), num=10)[:-1]
    tenths = np.linspace(0, max_steps, num=11)
    return sorted({min(round(float(step)), max_steps) for step in (*early, *tenths)})


def warn_of_unreached(steps: Iterable[int], last: int) -> None:
    if beyond := sorted({step for step in steps if step > last}):
        which = f"step {beyond[0]:,}" + (" or later" if len(beyond) > 1 else "")
        warn(
            f"{_UNREACHED}, which is step {last:,}, so there is no snapshot or probe at {which}. "
            "Train for longer, or name earlier steps."
        )


def forget_unreached(warnings: list[str]) -> None:
    """A run that goes on may get further than its earlier warnings say."""
    warnings[:] = [each for each in warnings if not each.startswith(_UNREACHED)]
