"""Time and peak memory of preparing a large corpus, and of starting to train on it.

    python benchmarks/scale.py TEXT [--megabytes 160 1600] [--scratch FOLDER]

The corpus is TEXT over and over. Each copy respells its long words, so that new word types keep
arriving as they do in real text. Memory is the resident size summed over the process tree.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import psutil

from lm_dynamics.core.tables import read_table
from lm_dynamics.text.reading import read_text
from lm_dynamics.text.tokenizer import Tokenizer

ROOT = Path(__file__).resolve().parent.parent
AFTER_A_LONG_WORD = re.compile(r"(?<=[a-z]{11})\b")
POLL_SECONDS = 0.05


def write_corpus(source: str, megabytes: float, path: Path) -> None:
    """Write whole paragraphs, one a line, up to about this size."""
    text = "".join(
        sentence.text + "\n" * sentence.ends_paragraph
        for document in read_text(source, Tokenizer())
        for sentence in document.sentences
    )
    stretches = AFTER_A_LONG_WORD.split(text)
    with path.open("wb") as file:
        for copy in count():
            left = int(megabytes * 1e6) - file.tell()
            data = str(copy).join(stretches).encode()
            file.write(data[: data.rfind(b"\n", 0, left) + 1])
            if len(data) >= left:
                return


def measure(arguments: list[str], cache: Path) -> tuple[float, float]:
    """The seconds and the peak megabytes of a Python command and all that it starts."""
    environment = os.environ | {"LM_DYNAMICS_CACHE": str(cache)}
    start, peak = time.perf_counter(), 0
    with TemporaryFile("w+") as log:
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log
        )
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in tree))
            time.sleep(POLL_SECONDS)
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(f"{arguments} failed:\n{log.read()}")
    return time.perf_counter() - start, peak / 1e6


def benchmark(source: str, megabytes: float, folder: Path) -> None:
    """Print a row for a first run, which has no cache, and for a second."""
    corpus = folder / "corpus.txt"
    write_corpus(source, megabytes, corpus)
    train = ["train.py", f"data.path={corpus}", "trainer.max_steps=20", "probes=none"]
    for run in ("first", "second"):
        seconds, peak = measure([*train, f"out={folder / run}"], folder / "cache")
        data = read_table(folder / run / "summary.json")["seconds"]["data"]
        print(f"| {megabytes:,g} | {run} | {data:.1f} | {seconds:.1f} | {peak:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", help="anything that data.path takes")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[160, 1600])
    parser.add_argument("--scratch", help="a folder with room for 3 times the largest corpus")
    options = parser.parse_args()
    print("| corpus (MB) | run | preparing (s) | in all (s) | peak memory (MB) |")
    print("|---" * 5 + "|")
    for megabytes in options.megabytes:
        with TemporaryDirectory(dir=options.scratch) as folder:
            benchmark(options.text, megabytes, Path(folder).resolve())


if __name__ == "__main__":
    main()
