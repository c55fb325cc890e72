from collections import Counter

import pytest

from lm_dynamics.analyses import ANALYSES, ProbeSettings
from lm_dynamics.pipeline.suite import ProbeSuite
from lm_dynamics.text.corpus import HeldOut

CLOSED = {"the": "DET", "a": "DET", "and": "CCONJ", ",": "PUNCT", ".": "PUNCT"}
CLOSED |= dict.fromkeys(["near", "in", "behind", "with", "under", "from"], "ADP")
ADJECTIVES = {"old", "small", "quiet", "green", "young", "bright", "narrow", "heavy"}


@pytest.fixture(scope="session")
def toy_tag():
    def tag(word):
        verb = word.endswith("ed") or word in ("saw", "found", "built", "left")
        return CLOSED.get(word.lower(), "ADJ" if word in ADJECTIVES else "VERB" if verb else "NOUN")

    return tag


@pytest.fixture(scope="session")
def treebank(toy_documents, toy_tag, tmp_path_factory):
    lines = []
    for sentence in (s for document in toy_documents[10:] for s in document.sentences[:10]):
        for number, word in enumerate(sentence.words, 1):
            features = {"the": "Definite=Def", "a": "Definite=Ind"}.get(word.lower(), "_")
            lines.append(f"{number}\t{word}\t_\t{toy_tag(word)}\t_\t{features}\t0\tdep\t_\t_")
        lines.append("")
    path = tmp_path_factory.mktemp("treebank") / "toy.conllu"
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture(scope="session")
def hold_out():
    def make(documents, seed=0):
        counts = Counter(w for d in documents for s in d.sentences for w in s.words)
        return HeldOut(list(documents), dict(counts), "toy", seed)

    return make


@pytest.fixture(scope="session")
def held_out(toy_documents, hold_out):
    return hold_out(toy_documents[:6])


@pytest.fixture(scope="session")
def make_settings(treebank):
    def make(**changes):
        small = {"passage_words": 32, "warmup": 4, "tagger_width": 12, "tagger_steps": 120}
        small["recall_pairs"] = 0
        return ProbeSettings(**{"treebank": str(treebank), "rank": 4, **small, **changes})

    return make


@pytest.fixture(scope="session")
def prepare(held_out, make_model, make_settings):
    def make(model=None, text=None, folder=None, extra=(), reuse=None, **changes):
        model, settings = model or make_model(), make_settings(**changes)
        return ProbeSuite(ANALYSES, text or held_out, model, settings, folder, extra, reuse=reuse)

    return make


@pytest.fixture(scope="session")
def suite(prepare):
    return prepare()


@pytest.fixture(scope="session")
def values():
    """Rows as a dict, keyed by (metric, layer, group, control)."""
    return lambda rows: {(r.metric, r.layer, r.group, r.control): r.value for r in rows}
