"""When a run is probed."""

import numpy as np

from lm_dynamics.probes.settings import ProbeSettings


def probe_steps(max_steps: int, settings: ProbeSettings) -> list[int]:
    """Step 0, log-spaced steps through the first tenth of the run, then every tenth.

    What is learned first needs the early steps; what keeps rising needs the late ones.
    """
    if settings.steps is not None:
        return sorted({step for step in settings.steps if step <= max_steps})
    early = np.geomspace(1, max(max_steps / 10, 1), num=10)[:-1]
    tenths = np.linspace(0, max_steps, num=11)
    return sorted({min(round(float(step)), max_steps) for step in (*early, *tenths)})
