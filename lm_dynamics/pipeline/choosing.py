"""The stages that the settings ask for, in the order in which they run."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.schema import Table
from lm_dynamics.pipeline.analysis import Analysis, imported, tables_of
from lm_dynamics.pipeline.stages import Given, Job, Stage
from lm_dynamics.pipeline.user_code import load_target, users_code


def choose_stages(
    job: Job,
    analyses: Sequence[Analysis],
    first: Sequence[Stage] = (),
    custom: Sequence[Stage] = (),
) -> list[Stage]:
    job.stages.extend(first)
    for analysis in analyses:
        job.stages.extend(list(imported(analysis.stages)(job)))
    named = [
        load_target(each, "analysis.stages", job.plan.seed) for each in job.plan.settings.stages
    ]
    users = [_CustomStage(stage) for stage in (*named, *custom)]
    _check_files([table for stage in users for table in stage.gives], tables_of(analyses))
    job.stages.extend(users)
    return job.stages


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


def _check_files(tables: Sequence[Table], built_in: Sequence[Table]) -> None:
    """`Results` names a table by its file's stem, so no two may share one."""
    taken = {table.name for table in built_in}
    for table in tables:
        if table.name in taken:
            raise SettingError(
                f"a stage gives {table.file}, and there is already a table of that name.\n"
                "Choose another file name."
            )
        taken.add(table.name)
