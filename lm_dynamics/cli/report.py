"""The report command."""

from collections.abc import Sequence
from pathlib import Path

from lm_dynamics.errors import SettingError
from lm_dynamics.report.writing import write_comparison, write_report
from lm_dynamics.store.folders import new_folder


def redraw(arguments: Sequence[str]) -> None:
    outs = [each.removeprefix("out=") for each in arguments if each.startswith("out=")]
    folders = [Path(each).expanduser() for each in arguments if not each.startswith("out=")]
    out = Path(outs[-1]).expanduser() if outs else None
    if not folders:
        raise SettingError("no folder was named.\nUsage: lm-report DIR... [out=DIR]")
    if (
        out
        and (out / "summary.json").exists()
        and [out.resolve()] != [f.resolve() for f in folders]
    ):
        raise SettingError(f"{out} holds a run, whose report would be lost.\nChoose another out=.")
    if len(folders) == 1:
        report = write_report(folders[0], out)
    else:
        report = write_comparison(folders, out or new_folder("comparison"))
    print(f"Report: {report}")
