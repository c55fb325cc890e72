"""The stages that compare each snapshot with a second model, and with the last snapshot."""

from collections.abc import Iterator

from lm_dynamics.analyses.similarity.probe import ModelComparison
from lm_dynamics.analyses.similarity.settings import SimilaritySettings
from lm_dynamics.analyses.similarity.tables import SELF_SIMILARITY, SIMILARITY
from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.pipeline.stages import Job, Stage, StageTables


class SecondModel(Stage):
    """Every layer of each snapshot against every layer of one other model."""

    gives = (SIMILARITY,)
    every_snapshot, remembers = True, False

    @property
    def name(self) -> str:
        """As the journals of interrupted analyses have it."""
        return "comparison" if SIMILARITY in self.gives else super().name

    def __init__(self, other: LanguageModel) -> None:
        self._other = other

    def prepare(self, job: Job) -> None:
        documents = self._other.codec.readable(job.material.documents_for(self._other), "the text")
        settings = job.plan.settings_of(SuiteSettings), job.plan.settings_of(SimilaritySettings)
        with job.plan.watch("similarity"):
            self._compare = ModelComparison(
                self._other, job.model, documents, job.plan.seed, *settings
            )

    def run(self, job: Job) -> StageTables:
        with job.plan.watch("similarity"):
            return {self.gives[0]: self._compare(job.model)}


class SelfSimilarity(SecondModel):
    """Each snapshot against the last. Nobody asks for it, so a short text only gets a warning."""

    gives = (SELF_SIMILARITY,)
    _is_possible = True

    def prepare(self, job: Job) -> None:
        try:
            super().prepare(job)
        except DataError as error:
            self._is_possible = False
            warn(f"The snapshots were not compared with the last: {error}")

    def run(self, job: Job) -> StageTables:
        return super().run(job) if self._is_possible else {}


def stages(job: Job) -> Iterator[Stage]:
    if other := job.material.second_model:
        yield SecondModel(other)
    if job.steps:
        yield SelfSimilarity(job.model)
