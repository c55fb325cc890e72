"""Made-up text with topics and agreement, and the files that the analyses of behaviour read."""

import json
import random
from itertools import product

TOPICS = 6
NOUNS = """player student king friend soldier author officer leader writer artist boy girl worker
teacher doctor brother sister farmer dog cat horse bird driver singer""".split()  # noqa: SIM905
VERBS = "see know want find meet like tell ask".split()  # noqa: SIM905
PLACES = "house tree river road table door window bridge".split()  # noqa: SIM905
ADJECTIVES, PREPOSITIONS = ["old", "small", "quiet", "young"], ["near", "behind", "beside"]


def sentence(rng, nouns):
    """Most have the long halves that a trial needs. A verb agrees with its clause's first noun."""

    def thing(nouns, ending=None):
        ending = rng.choice(["", "s"]) if ending is None else ending
        adjective = [rng.choice(ADJECTIVES)] * (rng.random() < 0.3)
        return " ".join(["the", *adjective, rng.choice(nouns) + ending])

    def places(count):
        return [f"{rng.choice(PREPOSITIONS)} {thing(PLACES)}" for _ in range(count)]

    def clause():
        of_noun, of_verb = rng.choice([("", "s"), ("s", "")])
        subject = [thing(nouns, of_noun), *places(rng.random() < 0.3)]
        return " ".join([*subject, rng.choice(VERBS) + of_verb, thing(nouns)])

    if rng.random() < 0.5:
        return f"{clause()} ."
    return f"{clause()} while {clause()} , and {' while '.join(clause() for _ in range(5))} ."


def documents(rng, count, lines):
    for number in range(count):
        nouns = NOUNS[number % TOPICS :: TOPICS]
        paragraphs = (" ".join(sentence(rng, nouns) for _ in range(3)) for _ in range(lines))
        yield "\n".join(paragraphs) + "\n"


def write_material(folder, lines):
    """`text/` has 24 documents of that many lines. `times.tsv` and `suite.json` lie beside it."""
    rng = random.Random(0)
    (folder / "text").mkdir(parents=True)
    for number, text in enumerate(documents(rng, 24, lines)):
        (folder / "text" / f"{number:02}.txt").write_text(text)

    rows = ["text\tposition\tword\ttime"]
    for text in range(10):
        words = " ".join(sentence(rng, NOUNS) for _ in range(4)).split()[:16]
        rows += [
            f"{text}\t{n}\t{w}\t{rng.gauss(200 + 9 * len(w), 20):.0f}" for n, w in enumerate(words)
        ]
    (folder / "times.tsv").write_text("\n".join(rows) + "\n")

    def condition(name, *contents):
        regions = [{"region_number": n, "content": text} for n, text in enumerate(contents, 1)]
        return {"condition_name": name, "regions": regions}

    items = [
        [condition("match", f"the {noun}s", verb), condition("mismatch", f"the {noun}", verb)]
        for noun, verb in product(NOUNS[:12], VERBS[:2])
    ]
    suite = {
        "meta": {"name": "agreement"},
        "region_meta": {"1": "subject", "2": "verb"},
        "predictions": [{"type": "formula", "formula": "(2;%match%) < (2;%mismatch%)"}],
        "items": [{"item_number": n, "conditions": each} for n, each in enumerate(items, 1)],
    }
    (folder / "suite.json").write_text(json.dumps(suite))


def write_large_vocabulary(folder, words):
    """A corpus for timing, which comes split. It has every word, and follows Zipf's law."""
    rng, names = random.Random(0), [f"w{n}" for n in range(words - 2)]
    drawn = rng.choices(names, [1 / rank for rank in range(1, len(names) + 1)], k=2 * words + 9000)
    folder.mkdir(parents=True)
    for split, tokens in {
        "train": [*drawn, "<unk>", *names],
        "valid": drawn[:500],
        "test": drawn[-500:],
    }.items():
        lines = (" ".join(tokens[n : n + 100]) + "\n" for n in range(0, len(tokens), 100))
        (folder / f"{split}.txt").write_text("".join(lines))
