"""The analysis command."""

from lm_dynamics.api.settings import AnalyzeSettings
from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.process import importing, print_summary, speed_up_process
from lm_dynamics.report.wandb_log import LoggerSettings, WandbLog


class AnalyzeCommandSettings(AnalyzeSettings):
    logger: LoggerSettings = LoggerSettings()


def _analyze(settings: AnalyzeCommandSettings, command: str) -> float | None:
    with importing():
        from lm_dynamics.api.analysis import run_analysis
        from lm_dynamics.api.results import REPORTED

    speed_up_process()
    results = run_analysis(settings, command)
    folder, about = results.folder, results.about
    assert folder and about.run_id and about.model
    identity = "analysis", about.run_id, about.training_run_id or about.run_id
    WandbLog(settings.logger, folder, results.config, *identity, REPORTED).finish()
    print_summary(results.findings(), folder / "report.html")
    return about.model.perplexity


ANALYZE = Command("analyze", AnalyzeCommandSettings, _analyze)
