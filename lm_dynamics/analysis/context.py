"""How much of its context a model uses."""

from lm_dynamics.analysis.pipeline import Given, Job, Stage


class Context(Stage):
    def run(self, job: Job) -> Given:
        return {}
