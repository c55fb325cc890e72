"""The entry points. Nothing heavy is imported before it is needed, so that --help is instant."""

import argparse
import sys

from lm_dynamics.cli import usage
from lm_dynamics.cli.terminal import program, reporting_errors


def train() -> None:
    if not _helped(usage.TRAIN):
        with reporting_errors():
            from lm_dynamics.cli.jobs import run_jobs
            from lm_dynamics.cli.train import TRAIN

            run_jobs(TRAIN, sys.argv[1:])


def analyze() -> None:
    if not _helped(usage.ANALYZE):
        with reporting_errors():
            from lm_dynamics.cli.analyze import ANALYZE
            from lm_dynamics.cli.jobs import run_jobs

            run_jobs(ANALYZE, sys.argv[1:])


def replicate() -> None:
    if not _helped(usage.REPLICATE):
        with reporting_errors():
            from lm_dynamics.cli.jobs import run_jobs
            from lm_dynamics.cli.replicate import REPLICATE

            run_jobs(REPLICATE, sys.argv[1:])


def report() -> None:
    if not _helped(usage.REPORT):
        with reporting_errors():
            from lm_dynamics.cli.report import redraw

            redraw(sys.argv[1:])


def dashboard() -> None:
    parser = argparse.ArgumentParser(description="Create the W&B dashboard of a project.")
    parser.add_argument("entity", help="the W&B user or team")
    parser.add_argument("project", help="what logger.project was for the runs")
    arguments = parser.parse_args()
    with reporting_errors():
        from lm_dynamics.report.dashboard import create_dashboard

        print(create_dashboard(arguments.entity, arguments.project))


def _helped(text: str) -> bool:
    if asked := bool({"-h", "--help"} & set(sys.argv[1:])):
        print(text.replace("$0", program()), end="")
    return asked
