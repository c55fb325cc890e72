"""What each unit tracks."""

from lm_dynamics.analysis.pipeline import Given, Job, Stage


class Features(Stage):
    def __init__(self, probes: object) -> None:
        self._probes = probes

    def run(self, job: Job) -> Given:
        return {}
