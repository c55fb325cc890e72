"""Whole commands, from start to exit, against the same commands of an earlier commit.

    python -m benchmarks.commands [NAME ...] [--release bb191f6] [--only ours]

Each command starts with an empty cache. The 2 x 650 model has Gulordava et al.'s 50,001 words and
random weights. For `analysis` a dense core is planted in its top layer, so that it has controllers
to ablate as well as slowest units. `busy` and `series` compare today's code with itself.
"""

import argparse
import compileall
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
TARGETS = {"analysis": 2, "one_group": 2, "pythia": 1.5, "demo": 1, "tests": 1}  # times as fast
SHORT = ["experiment=demo", "trainer.max_steps=300", "probes.steps=[0,100,300]"]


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

    def analysis(self, core=9):
        save_large_model(model := self.folder / "large.pt", core=core)
        vocabulary = self.data / "published" / "gulordava_vocab.txt"
        overrides = f"checkpoint={model}", f"vocab={vocabulary}", f"text={self.data / NOVEL}"
        return self._run("analyze.py", f"core-{core}", *overrides)

    def one_group(self):
        return self.analysis(core=0)

    def pythia(self):
        model = "checkpoint=hf:EleutherAI/pythia-14m"
        return self._run("analyze.py", "pythia", model, f"text={self.data / NOVEL}")

    def tests(self):
        """What `make test` does after the install."""
        shared = "-n", "auto", "--maxprocesses", "4", "--dist", "loadfile", "--no-loadscope-reorder"
        cost = self._timed("tests", "-m", "pytest", "-q", "-m", "not slow", *shared, may_fail=True)
        return cost._replace(note=(self.folder / "tests.log").read_text().splitlines()[-1])

    def demo(self, out="demo", overrides=("experiment=demo",)):
        """What `make run` does after the install."""
        best = self.folder / out / "checkpoints" / "best.ckpt"
        first = self._run("train.py", out, *overrides)
        second = self._run("analyze.py", f"{out}-analysis", f"checkpoint={best}", cache=out)
        left = sum(path.stat().st_size for path in self.folder.glob(f"{out}*/**/*")) / 1e6
        perplexity = self._summary(out)["valid_perplexity"]
        note = f"perplexity {perplexity:.1f}, {left:.0f} MB left; {first.note}; {second.note}"
        return Cost(first.seconds + second.seconds, max(first.gigabytes, second.gigabytes), note)

    def busy(self):
        """A short training and its analysis, alone and beside a process that never rests."""
        show("busy, alone", alone := self.demo("alone", SHORT))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                show("busy, beside it", beside := self.demo("beside", SHORT))
            finally:
                other.kill()
        print(f"busy: {beside.seconds / alone.seconds:.2f} times as long (target at most 1.6)")

    def series(self):
        """The last 5, 10 and 20 snapshots of one run."""
        steps = "trainer.max_steps=200", f"probes.steps={list(range(10, 201, 10))}".replace(" ", "")
        self._run("train.py", "snapshots", "experiment=demo", *steps, "probes.enabled=false")
        snapshots, costs = sorted(self.folder.glob("snapshots/checkpoints/step-*")), {}
        for count in (20, 10, 5):
            for path in snapshots[:-count]:
                path.unlink(missing_ok=True)
            run = f"checkpoint={self.folder / 'snapshots'}"
            costs[count] = self._run("analyze.py", f"series-{count}", run, "probes=none")
            show(f"series of {count}", costs[count])
        for few, many in (5, 10), (10, 20):
            seconds, gigabytes = (b - a for a, b in zip(costs[few][:2], costs[many], strict=False))
            more = f"{seconds / (many - few):.1f} s and {1000 * gigabytes / (many - few):.0f} MB"
            print(f"series: from {few} to {many} snapshots, {more} for each further one")

    def _run(self, script, out, *overrides, cache=None):
        arguments = self.code / script, *overrides, f"out={self.folder / out}"
        cost = self._timed(out, *arguments, cache=cache)
        phases = self._summary(out)["seconds"].items()
        note = ", ".join(f"{name} {s:.0f}" for name, s in phases if s >= 0.5)
        return cost._replace(note=f"{script} {cost.seconds:.0f} s ({note})")

    def _timed(self, name, *arguments, cache=None, may_fail=False):
        path = os.pathsep.join(map(str, [self.code, SAMPLE]))
        cache = self.folder / "caches" / (cache or name)
        env = os.environ | {"PYTHONPATH": path, "LM_DYNAMICS_CACHE": str(cache)}
        with (log := self.folder / f"{name}.log").open("wb") as file:
            start, places = perf_counter(), {"cwd": self.code, "stdout": file, "stderr": file}
            process = subprocess.Popen([sys.executable, *arguments], env=env, **places)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = perf_counter() - start, status
        if status and not may_fail:
            raise SystemExit(log.read_text())
        return Cost(seconds, usage.ru_maxrss * 1024 / 1e9, "")

    def _summary(self, out):
        return json.loads((self.folder / out / "summary.json").read_text())


def show(name, cost):
    print(f"{name}: {cost.seconds:.0f} s, {cost.gigabytes:.2f} GB; {cost.note}", flush=True)


def checked_out(commit, folder):
    archive = folder / "release.tar"
    subprocess.run(["git", "-C", ROOT, "archive", "-o", archive, commit], check=True)
    with tarfile.open(archive) as members:
        members.extractall(folder / "code", filter="data")
    if (ROOT.parent / "shared").is_dir():  # so that both sides' tests have the same data
        (folder / "shared").symlink_to(ROOT.parent / "shared")
    compileall.compile_dir(folder / "code", quiet=1)
    return folder / "code"


def main():
    names = [*TARGETS, "busy", "series"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(names)}")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--release", default="bb191f6")
    parser.add_argument("--only", choices=["ours", "release"])
    parser.add_argument("--keep", type=Path, help="a folder for what the commands write")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(names)}")
    with TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(exist_ok=True)
        codes = {"release": checked_out(options.release, Path(temporary)), "ours": ROOT}
        chosen = [options.only] if options.only else list(codes)
        sides = {side: Side(codes[side], folder / side, options.data.resolve()) for side in chosen}
        for name in options.names or names:
            if name not in TARGETS:
                getattr(sides[chosen[-1]], name)()
                continue
            costs = {side: getattr(each, name)() for side, each in sides.items()}
            for side, cost in costs.items():
                show(f"{name}, {side}", cost)
            if not options.only:
                ratio = costs["release"].seconds / costs["ours"].seconds
                print(f"{name}: {ratio:.2f}x (target {TARGETS[name]}x)", flush=True)


if __name__ == "__main__":
    main()
