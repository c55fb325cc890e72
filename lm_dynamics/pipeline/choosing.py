"""The stages that the settings ask for, in the order in which they run."""

from collections.abc import Container, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.schema import Table
from lm_dynamics.core.summary import About
from lm_dynamics.pipeline.analysis import Analysis, imported, tables_of
from lm_dynamics.pipeline.stages import Job, Stage, StageTables
from lm_dynamics.pipeline.user_code import load_target, users_code


def choose_stages(
    job: Job,
    analyses: Sequence[Analysis],
    first: Sequence[Stage] = (),
    custom: Sequence[Stage | Analysis] = (),
) -> list[Stage]:
    """Users' own come last: those that the settings name, and then the `custom` ones."""
    job.stages.extend(first)
    for analysis in analyses:
        job.stages.extend(_stages_of(analysis, job))
    targets, seed = job.plan.settings.stages, job.plan.seed
    named = [*(load_target(each, "analysis.stages", seed) for each in targets), *custom]
    users = [each if isinstance(each, Analysis) else Analysis("", [each]) for each in named]
    stages = [
        CustomStage(stage, each)
        for each in users
        for stage in _stages_of(each, job) or [_NoStage()]
    ]
    _refuse_repeats("table", [t.name for s in stages for t in s.gives], tables_of(analyses))
    _refuse_repeats("analysis", [each.name for each in users if each.name], analyses)
    job.stages.extend(stages)
    return job.stages


def users_analyses(stages: Sequence[Stage], left_out: Container[str]) -> list[Analysis]:
    """Those of users' own that have sections, unless one of their stages was left out."""
    custom = [stage for stage in stages if isinstance(stage, CustomStage)]
    lacking = {stage.analysis.name for stage in custom if stage.name in left_out}
    analyses = {stage.analysis.name: stage.analysis for stage in custom if stage.analysis.sections}
    return [analysis for name, analysis in analyses.items() if name not in lacking]


def _stages_of(analysis: Analysis, job: Job) -> list[Stage]:
    stages = imported(analysis.stages)
    return list(stages(job) if callable(stages) else stages)


class _NoStage(Stage):
    """Stands for an analysis that only reports on others' tables."""

    def run(self, job: Job) -> StageTables:
        return {}


class CustomStage(Stage):
    """A user's stage. It gets copies of the model and tables, so it cannot change other results."""

    def __init__(self, stage: Stage, analysis: Analysis) -> None:
        if not isinstance(stage, Stage):
            raise SettingError(
                f"{stage!r:.80} is not a stage.\n"
                "Give an instance of lm_dynamics.Stage, or an lm_dynamics.Analysis that lists some."
            )
        is_list = all(isinstance(each, list | tuple) for each in (stage.needs, stage.gives))
        if not is_list or not all(isinstance(table, Table) for table in stage.gives):
            raise SettingError(
                f"the `needs` and `gives` of the stage {stage.name} must be lists.\n"
                "Each item of `gives` is an lm_dynamics.Table."
            )
        self._stage, self.analysis = stage, analysis
        self.needs, self.gives = stage.needs, stage.gives
        self.every_snapshot, self.remembers = stage.every_snapshot, stage.remembers

    @property
    def name(self) -> str:
        return self._stage.name

    def prepare(self, job: Job) -> None:
        with users_code(f"stage {self.name}", job.model, job.plan.seed) as model:
            self._stage.prepare(replace(job, model=model))

    def run(self, job: Job) -> StageTables:
        with (
            job.plan.watch(self.name),
            users_code(f"stage {self.name}", job.model, job.plan.seed) as model,
        ):
            tables = self._stage.run(replace(job, model=model, tables=deepcopy(job.tables)))
            if not isinstance(tables, Mapping):
                raise TypeError(f"run returned a {type(tables).__name__}, not a dict of its tables")
        # The report shows a table from its declaration, without importing the stage.
        declared = [*About.of(job.summary).custom_tables, *(t.describe() for t in self.gives)]
        job.record(About(custom_tables=declared))
        return tables


def _refuse_repeats(kind: str, names: Sequence[str], built_in: Sequence[Table | Analysis]) -> None:
    taken = {each.name for each in built_in}
    for name in names:
        if name in taken:
            raise SettingError(f"there is already another {kind} named {name}.\nRename yours.")
        taken.add(name)
