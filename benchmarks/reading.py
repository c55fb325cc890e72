"""Surprisal for Natural Stories against minicons, and reading a million rows of reading times.

    python -m benchmarks.reading [surprisal] [table] [--model NAME] [--stories N] [--data FOLDER]

FOLDER holds reading/natural_stories.tsv. Times are CPU seconds on one thread.
"""

import argparse
import csv
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import pandas as pd
import torch

import lm_dynamics
from benchmarks.__main__ import row
from benchmarks.timescale_map import DATA
from lm_dynamics.analyses.reading.settings import ReadingColumns
from lm_dynamics.analyses.reading.times import read_times
from lm_dynamics.cli.process import speed_up_process
from lm_dynamics.models.arithmetic import describe_device

PARTICIPANTS = 98  # of 10,256 words each
CLOSE = 2e-3  # bits


def timed(work):
    start = process_time()
    return work(), process_time() - start


def stories(data):
    path = data / "reading" / "natural_stories.tsv"
    return pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)


def surprisal(options):
    if not find_spec("minicons"):
        print("minicons is not installed, so it was not compared")
        return
    from minicons.scorer import IncrementalLMScorer

    model, theirs = lm_dynamics.load(f"hf:{options.model}"), IncrementalLMScorer(options.model)
    theirs.model.float()
    texts = stories(options.data).groupby("text")["word"].agg(" ".join).tolist()[: options.stories]
    # minicons has no windows, so both get as much of each story as fits the context.
    room = model.network.max_context - 1
    for n, text in enumerate(texts):
        if len(ids := theirs.tokenizer(text).input_ids) > room:
            texts[n] = theirs.tokenizer.decode(ids[:room]).rpartition(" ")[0]

    def by_word(text):
        how = {"surprisal": True, "base_two": True, "bos_token": True, "bow_correction": True}
        (tokens,) = theirs.token_score([text], **how)
        starts = [n for n, (token, _) in enumerate(tokens) if n == 1 or token.startswith("Ġ")]
        return np.add.reduceat([value for _, value in tokens], starts)

    words, ours = timed(lambda: model.surprisal(texts))
    expected, seconds = timed(lambda: np.concatenate([by_word(text) for text in texts]))
    row(f"{options.model}, {len(words):,} words; minicons by story", ours, seconds, "1.5x")
    # minicons leaves a first word's start uncorrected, and takes no end token for a boundary.
    differences = (words["surprisal"] - expected)[words["index"] > 0].abs()
    print(f"  as they are, the words differ by {differences.median():.1e} bits at the median")
    ends = sorted(model.vocabulary.special_ids)
    theirs.bow_subword_idx = sorted({*theirs.bow_subword_idx, *ends})
    largest = np.abs(words.query("sentence == 0")["surprisal"] - by_word(texts[0]))[1:].max()
    print(f"  with the end token as a boundary, the first story's differ by at most {largest:.1e}")
    if not largest <= CLOSE:
        raise AssertionError("the baseline computes something else")


def table(options):
    """As Natural Stories' processed_RTs.tsv has it, and as R writes that as CSV."""
    words = stories(options.data).rename(columns={"text": "item", "position": "zone"})
    rows = pd.concat(
        [words[["item", "zone", "word"]].assign(WorkerId=f"A{n:013}") for n in range(PARTICIPANTS)]
    )
    rng = np.random.default_rng(0)
    rows = rows.assign(WorkTimeInSeconds=3960, correct=6, RT=rng.integers(100, 3000, len(rows)))
    rows = rows.assign(nItem=84, meanItemRT=369.011904761905, sdItemRT=160.579935320232)
    expected = rows.groupby(["item", "zone"])["RT"].mean()
    layouts = {
        "TSV": {"sep": "\t", "quoting": csv.QUOTE_NONE},
        "quoted CSV": {"quoting": csv.QUOTE_NONNUMERIC},
    }
    for name, layout in layouts.items():
        with TemporaryDirectory() as folder:
            rows.sample(frac=1, random_state=0).to_csv(
                path := Path(folder, "times"), index=False, **layout
            )
            times, seconds = timed(lambda path=path: read_times(str(path), ReadingColumns()))
            size = path.stat().st_size / 1e6
        np.testing.assert_allclose(times.words["time"], expected)
        print(f"{len(rows):,} rows, {size:.0f} MB of {name}: {seconds:.1f} s (aim: under 10)")


if __name__ == "__main__":
    benchmarks = {"surprisal": surprisal, "table": table}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(benchmarks)}")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--stories", type=int, default=10)
    parser.add_argument("--data", type=Path, default=DATA)
    options = parser.parse_args()
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(benchmarks)}")
    speed_up_process()  # as the commands do; the baseline gets it too
    torch.set_num_threads(1)
    print(describe_device(torch.device("cpu")), flush=True)
    for name in options.names or benchmarks:
        benchmarks[name](options)
