"""How good the taggers are, and what probing costs.

python benchmarks/probes.py [--data PATH] [--treebank FILE] [--width 128] [--vocab-size 10000]
"""

import argparse
import os
import tempfile
import time

import pandas as pd
import torch

from lm_dynamics.analyses import ANALYSES, ProbeSettings
from lm_dynamics.cli.process import speed_up_process
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.pipeline.suite import ProbeSuite
from lm_dynamics.text.corpus import prepare_corpus
from lm_dynamics.text.settings import DataSettings


def timed(name, work):
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    print(f"{name}: {time.perf_counter() - wall:.1f} s ({time.process_time() - cpu:.1f} s of CPU)")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="as data.path; by default the sample corpus")
    parser.add_argument("--treebank", help="by default HanTa labels the text")
    parser.add_argument("--level", default="word", choices=["word", "char"])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--vocab-size", type=int, default=10_000)
    args = parser.parse_args()
    speed_up_process()  # as train.py does

    corpus = prepare_corpus(DataSettings(path=args.data, vocab_size=args.vocab_size), args.level)
    shape = Architecture("lstm", len(corpus.vocabulary), args.width, (args.width,) * 2)
    model = LanguageModel(
        RecurrentNetwork.from_seed(shape, seed=0), corpus.vocabulary, corpus.tokenizer
    )
    arguments = corpus.held_out(), model, ProbeSettings(treebank=args.treebank), None
    print(f"{shape.describe()}; {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as empty:
        os.environ["LM_DYNAMICS_CACHE"] = empty
        timed("prepare, training the taggers", lambda: ProbeSuite(ANALYSES, *arguments))
        suite = timed("prepare, taggers cached", lambda: ProbeSuite(ANALYSES, *arguments))
    for name in ("first step", "later step"):
        timed(name, lambda: suite.measure(model))
    print(pd.DataFrame(suite.summary.pop("taggers")).to_string())
    print(suite.summary)


if __name__ == "__main__":
    main()
