"""A small made-up corpus, so that the examples need no download. Use your own in its place."""

import random
from pathlib import Path

NOUNS = ["farmer", "river", "house", "garden", "horse", "letter", "window", "teacher", "market"]
NOUNS += ["bridge", "doctor", "village", "forest", "sailor", "harbour", "castle", "island", "tower"]
VERBS = ["saw", "found", "built", "crossed", "watched", "painted", "followed", "left"]
PLACES = ["near", "in", "behind", "with", "under"]
WORDS = ["<unk>", "<eos>", "the", "a", "and", ",", ".", *NOUNS, *VERBS, *PLACES]


def sentence(rng, nouns):
    def thing():
        return f"{rng.choice(['the', 'a'])} {rng.choice(nouns)}"

    def clause(length):
        places = " ".join(f"{rng.choice(PLACES)} {thing()}" for _ in range(length))
        return f"{thing()} {rng.choice(VERBS)} {thing()} {places}"

    return f"{clause(rng.randint(1, 4))} , and {clause(rng.randint(4, 9))} ."


def toy_corpus(folder="runs/toy-corpus"):
    """Write 40 documents, each about nouns of its own. Returns the folder and all the ids."""
    rng, folder, ids = random.Random(0), Path(folder), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(40):
        nouns = rng.sample(NOUNS, 5)
        # Each line is a paragraph, and so ends in <eos>.
        lines = [" ".join(sentence(rng, nouns) for _ in range(3)) for _ in range(20)]
        (folder / f"{number:02}.txt").write_text("\n\n".join(lines) + "\n")
        ids += [WORDS.index(word) for line in lines for word in [*line.split(), "<eos>"]]
    return folder, ids
