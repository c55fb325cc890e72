"""The analysis command."""

from pathlib import Path

from lm_dynamics.api.settings import AnalyzeSettings
from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.process import print_summary, speed_up_process
from lm_dynamics.report.wandb_log import LoggerSettings


class AnalyzeCommandSettings(AnalyzeSettings):
    logger: LoggerSettings = LoggerSettings()


def _analyze(settings: AnalyzeCommandSettings, command: str) -> float | None:
    from lm_dynamics.api.analysis import run_analysis, save
    from lm_dynamics.report.wandb_log import WandbLog
    from lm_dynamics.store.results import Results

    speed_up_process()
    tables = run_analysis(settings, command)
    folder = save(tables, Path(settings.out).expanduser() if settings.out else None)
    summary = tables["summary.json"]
    group = summary["training_run_id"] or summary["run_id"]
    config = tables["config.yaml"]
    WandbLog(settings.logger, folder, config, "analysis", summary["run_id"], group).finish()
    print_summary(Results(tables).findings(), folder / "report.html")
    return summary["model"]["perplexity"]


ANALYZE = Command("analyze", AnalyzeCommandSettings, _analyze)
