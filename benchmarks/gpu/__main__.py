"""Check training and every analysis on a GPU against the CPU, time them, and print one table."""

import argparse
import os
import shutil
import sys
from contextlib import closing
from functools import partial
from importlib.metadata import version
from time import perf_counter

from benchmarks.gpu.check import TINY, Check, Failure, Size
from lm_dynamics.core.folders import new_folder

KEY = """\
An analysis has its largest error against the CPU on the same weights, or n/a if it does not apply.
A time is ours, and then how many times as long plain PyTorch takes."""


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    meaning = "cpu checks tiny models on a simulated GPU"
    parser.add_argument("device", nargs="?", choices=["cuda", "cpu"], default="cuda", help=meaning)
    is_simulated, start = parser.parse_args().device == "cpu", perf_counter()
    folder = new_folder("check-gpu").resolve()
    os.environ.update(LM_DYNAMICS_CACHE=str(folder / "cache"), HF_HUB_OFFLINE="1")
    if is_simulated:
        os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    with closing(Check(folder, TINY if is_simulated else Size(), is_simulated)) as check:
        try:
            device = check.call("device")
        except Failure as failure:
            shutil.rmtree(folder)
            sys.exit(f"error: {failure.args[0].partition(': ')[2]}")
        check.run(device, partial(print, file=sys.stderr))
    print(f"\nOn {device}, with PyTorch {version('torch')}, in {perf_counter() - start:.0f} s:\n")
    print(check.table(), KEY, sep="\n\n")
    if is_simulated:
        print("The CPU did all the work, under CUDA's rules, so these times say nothing of a GPU.")
    for (row, model), reason in check.failures.items():
        print(f"\nFAILED {row}, {model}: {reason}")
    if check.failures:
        sys.exit(f"\nThe logs and the result folders are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
