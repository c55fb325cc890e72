"""The analysis command."""

from lm_dynamics.api.settings import AnalyzeSettings
from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.process import importing, print_summary, speed_up_process
from lm_dynamics.report.wandb_log import LoggerSettings


class AnalyzeCommandSettings(AnalyzeSettings):
    logger: LoggerSettings = LoggerSettings()


def _analyze(settings: AnalyzeCommandSettings, command: str) -> float | None:
    with importing():
        from lm_dynamics.api.analysis import run_analysis
        from lm_dynamics.report.wandb_log import WandbLog

    speed_up_process()
    results = run_analysis(settings, command)
    folder, summary, config = results.folder, results.summary, results.config
    assert folder is not None
    group = summary["training_run_id"] or summary["run_id"]
    WandbLog(settings.logger, folder, config, "analysis", summary["run_id"], group).finish()
    print_summary(results.findings(), folder / "report.html")
    return summary["model"]["perplexity"]


ANALYZE = Command("analyze", AnalyzeCommandSettings, _analyze)
