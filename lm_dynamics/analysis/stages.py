"""The stages of an analysis, in the order in which they run. A new one gets a line here."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

from lm_dynamics.analysis.ablation.stage import Ablation
from lm_dynamics.analysis.connectivity.stage import Connectivity
from lm_dynamics.analysis.context import Context
from lm_dynamics.analysis.features.stage import Features
from lm_dynamics.analysis.over_training import OverTraining
from lm_dynamics.analysis.pairs.effects import Effects
from lm_dynamics.analysis.pairs.stage import Pairs
from lm_dynamics.analysis.pipeline import Given, Job, Stage
from lm_dynamics.analysis.probing import Comparison, Marks, Probes, SelfSimilarity
from lm_dynamics.analysis.timescales.stage import Correlations, Timescales
from lm_dynamics.errors import SettingError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.probes.user_code import load_target, users_code
from lm_dynamics.store import outputs
from lm_dynamics.store.schema import Table


def choose_stages(
    job: Job,
    probes: Probes | None = None,
    other: LanguageModel | None = None,
    custom: Sequence[Stage] = (),
    similarity: ProbeSettings = ProbeSettings(),  # noqa: B008  (it is frozen)
    pairs: str | None = None,
) -> list[Stage]:
    """`other` is a model to compare with, and `similarity` says how models are compared."""
    settings, is_series = job.plan.settings, bool(job.steps)
    mapped, connected = settings.enabled, settings.enabled and settings.connectivity
    usual = ("pairs", "features", "context") if mapped else ()
    function = set[str](usual if settings.function is None else settings.function)
    scored = Pairs(pairs)
    built_in = [
        is_series and Marks(),
        probes,
        other and Comparison(other, similarity),
        is_series and SelfSimilarity(job.model, similarity),
        mapped and Timescales(),
        connected and Connectivity(),
        mapped and Correlations(),
        (connected or bool(settings.ablate)) and Ablation(),
        bool(pairs or {"pairs", "effects"} & function) and scored,
        "effects" in function and Effects(scored),
        "features" in function and Features(similarity),
        "context" in function and Context(),
        mapped and is_series and OverTraining(),
    ]
    named = [load_target(entry, "analysis.stages", job.plan.seed) for entry in settings.stages]
    own = [_CustomStage(stage) for stage in (*named, *custom)]
    _check_files([table for stage in own for table in stage.gives])
    return [*(stage for stage in built_in if isinstance(stage, Stage)), *own]


class _CustomStage(Stage):
    """A user's stage. It gets copies of the model and tables, so it cannot change other results."""

    def __init__(self, stage: Stage) -> None:
        if not isinstance(stage, Stage):
            raise SettingError(
                f"{stage!r:.80} is not a stage.\n"
                "Name a subclass of lm_dynamics.Stage, or pass an instance of one."
            )
        is_list = all(isinstance(each, list | tuple) for each in (stage.needs, stage.gives))
        if not is_list or not all(isinstance(table, Table) for table in stage.gives):
            raise SettingError(
                f"the `needs` and `gives` of the stage {stage.name} must be lists.\n"
                "Each item of `gives` is an lm_dynamics.Table."
            )
        self._stage = stage
        self.needs, self.gives = stage.needs, stage.gives
        self.every_snapshot, self.remembers = stage.every_snapshot, stage.remembers

    @property
    def name(self) -> str:
        return self._stage.name

    def prepare(self, job: Job) -> None:
        with users_code(f"stage {self.name}", job.model, job.plan.seed) as model:
            self._stage.prepare(replace(job, model=model))

    def run(self, job: Job) -> Given:
        with (
            job.plan.watch(self.name),
            users_code(f"stage {self.name}", job.model, job.plan.seed) as model,
        ):
            given = self._stage.run(replace(job, model=model, tables=deepcopy(job.tables)))
            if not isinstance(given, Mapping):
                raise TypeError(f"run returned a {type(given).__name__}, not a dict of its tables")
        # The report shows a table from its declaration, without importing the stage.
        job.summary.setdefault("custom_tables", []).extend(t.describe() for t in self.gives)
        return given


def _check_files(tables: Sequence[Table]) -> None:
    """`Results` names a table by its file's stem, so no two may share one."""
    taken = {table.name for table in outputs.ALL}
    for table in tables:
        if table.name in taken:
            raise SettingError(
                f"a stage gives {table.file}, and there is already a table of that name.\n"
                "Choose another file name."
            )
        taken.add(table.name)
