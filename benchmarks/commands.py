"""Whole commands, from start to exit, against the same commands of an earlier commit.

    python -m benchmarks.commands [NAME ...] [--release 69e7e4c] [--only ours]

Each side has an empty cache of its own. The 2 x 650 model has Gulordava et al.'s 50,001 words and
random weights, with a dense core planted in its top layer so that it has controllers to ablate.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.timescale_map import DATA, NOVEL

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = Path(sys.prefix, "share", "lm-dynamics")  # where `make install` unpacks gensim's corpus
TARGETS = {"analysis": "4x", "demo": "1.6x", "series": "2x"}


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # of the largest process
    note: str


def save_large_model(path, words=50_001, width=650, core=9):
    torch.manual_seed(0)
    parts = {"encoder": nn.Embedding(words, width), "rnn": nn.LSTM(width, width, 2)}
    weights = nn.ModuleDict(parts | {"decoder": nn.Linear(width, words)}).state_dict()
    weights["rnn.weight_hh_l1"][:core, :core] = 0.3 * torch.randn(core, core).sign()
    torch.save(weights, path)


class Side:
    """One checkout, and a folder for what it writes."""

    def __init__(self, code, folder, data):
        self.code, self.folder, self.data = code, folder, data
        folder.mkdir(exist_ok=True)

    def analysis(self):
        save_large_model(model := self.folder / "large.pt")
        vocabulary = self.data / "published" / "gulordava_vocab.txt"
        overrides = f"checkpoint={model}", f"vocab={vocabulary}", f"text={self.data / NOVEL}"
        return self._run("analyze.py", "large", *overrides)

    def demo(self):
        """What `make run` does after the install."""
        best = self.folder / "demo" / "checkpoints" / "best.ckpt"
        first = self._run("train.py", "demo", "experiment=demo")
        second = self._run("analyze.py", "demo-analysis", f"checkpoint={best}")
        left = sum(path.stat().st_size for path in self.folder.glob("demo*/**/*")) / 1e6
        perplexity = self._summary("demo")["valid_perplexity"]
        note = f"perplexity {perplexity:.1f}, {left:.0f} MB left; {first.note}; {second.note}"
        return Cost(first.seconds + second.seconds, max(first.gigabytes, second.gigabytes), note)

    def series(self):
        if not (self.folder / "demo").exists():
            self.demo()
        return self._run("analyze.py", "series", f"checkpoint={self.folder / 'demo'}")

    def _run(self, script, out, *overrides):
        path = os.pathsep.join(map(str, [self.code, SAMPLE]))
        env = os.environ | {"PYTHONPATH": path, "LM_DYNAMICS_CACHE": str(self.folder / "cache")}
        command = [sys.executable, self.code / script, *overrides, f"out={self.folder / out}"]
        with (log := self.folder / f"{out}.log").open("wb") as file:
            start = perf_counter()
            process = subprocess.Popen(command, stdout=file, stderr=file, env=env)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = perf_counter() - start, status
        if status:
            raise SystemExit(log.read_text())
        phases = self._summary(out)["seconds"].items()
        note = ", ".join(f"{name} {s:.0f}" for name, s in phases if s >= 0.5)
        return Cost(seconds, usage.ru_maxrss * 1024 / 1e9, f"{script} {seconds:.0f} s ({note})")

    def _summary(self, out):
        return json.loads((self.folder / out / "summary.json").read_text())


def checked_out(commit, folder):
    archive = folder / "release.tar"
    subprocess.run(["git", "-C", ROOT, "archive", "-o", archive, commit], check=True)
    with tarfile.open(archive) as members:
        members.extractall(folder / "code", filter="data")
    return folder / "code"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(TARGETS)}")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--release", default="69e7e4c")
    parser.add_argument("--only", choices=["ours", "release"])
    parser.add_argument("--keep", type=Path, help="a folder for what the commands write")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TARGETS):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(TARGETS)}")
    with TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(exist_ok=True)
        codes = {"release": checked_out(options.release, Path(temporary)), "ours": ROOT}
        chosen = [options.only] if options.only else list(codes)
        sides = {side: Side(codes[side], folder / side, options.data) for side in chosen}
        for name in options.names or TARGETS:
            costs = {side: getattr(each, name)() for side, each in sides.items()}
            for side, cost in costs.items():
                print(f"{name}, {side}: {cost.seconds:.0f} s, {cost.gigabytes:.2f} GB; {cost.note}")
            if not options.only:
                ratio = costs["release"].seconds / costs["ours"].seconds
                print(f"{name}: {ratio:.2f}x (target {TARGETS[name]})", flush=True)


if __name__ == "__main__":
    main()
