"""Made-up reading times and test suites, in the words of `toy_text`."""

import json
import random

import numpy as np
import pandas as pd

from tests.conftest import NOUNS, VERBS, toy_sentence


def reading_times(texts=12, words=20, seed=0):
    """A row for each word. Longer words take longer, and the rest is noise."""
    rng, rows = random.Random(seed), []
    for text in range(1, texts + 1):
        written = " ".join(toy_sentence(rng, NOUNS) for _ in range(words)).split()[:words]
        rows += [(text, position, word) for position, word in enumerate(written)]
    table = pd.DataFrame(rows, columns=["text", "position", "word"])
    noise = np.random.default_rng(seed).normal(0, 20, len(table))
    frequency = np.log(table.groupby("word")["word"].transform("size") + 1).round(3)
    return table.assign(
        time=(200 + 9 * table["word"].str.len() + noise).round(1), frequency=frequency
    )


def suite(items, *formulas, name="made_up"):
    """`items` has, for each item, the contents of each condition's regions."""

    def regions(contents):
        return [{"region_number": n, "content": text} for n, text in enumerate(contents, 1)]

    def conditions(item):
        return [{"condition_name": key, "regions": regions(item[key])} for key in item]

    return {
        "meta": {"name": name, "metric": "sum"},
        "region_meta": {"1": "subject", "2": "verb"},
        "predictions": [{"type": "formula", "formula": formula} for formula in formulas],
        "items": [{"item_number": n, "conditions": conditions(x)} for n, x in enumerate(items, 1)],
    }


def word_order(items=24, name="order"):
    """A verb follows a noun, and not an article. Every item has the same two words to tell by."""
    sentences = [
        {
            "good": [f"The {noun} near the river", VERBS[0], "the horse", "."],
            "bad": [f"The {noun} near river the", VERBS[0], "the horse", "."],
        }
        for noun in NOUNS[:items]
    ]
    return suite(sentences, "(2;%good%) < (2;%bad%)", name=name)


def saved(folder):
    """The settings `reading` and `suites`, for small files in `folder`."""
    reading_times(texts=10, words=16).to_csv(folder / "times.csv", index=False)
    (folder / "order.json").write_text(json.dumps(word_order()))
    return {"reading": folder / "times.csv", "suites": folder / "order.json"}
