"""Every analysis, on models that have learned nothing. None may say that they have."""

import json
import re
from itertools import product

import pytest
import torch
from torch import nn

import lm_dynamics
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.core.tables import read_tables
from tests.analyses import stimuli
from tests.conftest import LITTLE_FUNCTION, NOUNS, VERBS, contents

PROBES = {"taggers": ["pos", "topic"], "tagger_steps": 15, "tagger_width": 8, "rank": 4}
PROBES |= {"steps": [0, 1, 2], "words": 1500, "concentration_tokens": 4000}
SMALL = {"trials": 20, "random_contexts": 3, "normalisation_tokens": 1000, "resamples": 20}
SMALL |= {"passages": 4, "passage_tokens": 60, "z": 2, "conditions": ["shuffled"], "ablate": [0, 1]}
SMALL |= {"directions": 1, "direction_passages": 0, "carrier_passages": 4}


class Recurrent(nn.Module):
    def __init__(self, words, cell, width=32):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(words, 8), cell(8, width, num_layers=2)
        self.out = nn.Linear(width, words)

    def forward(self, ids):
        return self.out(self.rnn(self.embed(ids))[0])


def mostly_dead(model):
    for weights in model.rnn.parameters():
        weights.data.view(4, 32, -1)[:, 8:] = 0


def biases_alone(model):
    for name, weights in model.named_parameters():
        weights.data *= "bias" in name


@pytest.fixture
def pairs(request, tmp_path):
    """Both files reuse a few critical words, so a fixed preference can get most of them right."""
    if request.param == "BLiMP":
        path = request.getfixturevalue("shared_data") / "pairs/blimp/anaphor_gender_agreement.jsonl"
        rows = map(json.loads, path.read_text().splitlines()[:400])
        return [(row["sentence_good"], row["sentence_bad"]) for row in rows]
    starts = [f"The {noun} {verb} the" for noun, verb in product(NOUNS[:20], VERBS)]
    return [(f"{start} river.", f"{start} horse.") for start in starts]


def assert_no_claim(kind, seed, pairs, toy_text, make_model, make_hf, folder):
    """A series whose snapshots are drawn afresh, probed as it is recorded and then analysed."""
    (file := folder / "pairs.tsv").write_text("good\tbad\n" + "\n".join(map("\t".join, pairs)))
    new = re.findall(r"\w+", " ".join(map(" ".join, pairs)))
    vocab = list(dict.fromkeys([*make_model().vocabulary.tokens, *new]))

    def fresh(step):
        if kind == "transformer":
            return make_hf(seed=10 * seed + step)[0]
        torch.manual_seed(10 * seed + step)
        model = Recurrent(len(vocab), nn.GRU if kind == "gru" else nn.LSTM)
        {"mostly dead": mostly_dead, "biases alone": biases_alone}.get(kind, id)(model)
        return model

    model, run = fresh(0), folder / "run"
    vocab_or_tokenizer = make_hf()[1] if kind == "transformer" else vocab
    probes = PROBES | {"pairs": file} | stimuli.saved(folder)
    with lm_dynamics.Recorder(model, toy_text, vocab_or_tokenizer, run, **probes) as r:
        for step in (1, 2):
            model.load_state_dict(fresh(step).state_dict())
            r.step()
    results = lm_dynamics.analyze(run, pairs=file, function="all", **SMALL, **LITTLE_FUNCTION)
    findings = results["findings"]
    assert not findings.query("clear")["sentence"].tolist()
    assert not [each.sentence for each in contents(read_tables(run)).findings if each.clear]
    return set(findings["analysis"])


KINDS = ["lstm", "gru", "transformer", "mostly dead", "biases alone"]
QUICK = [(kind, 0, "made up") for kind in ("lstm", "transformer", "mostly dead")]
QUICK += [("biases alone", 0, "BLiMP")]
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for case in product(KINDS, range(3), ["made up", "BLiMP"])
]


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(("kind", "seed", "pairs"), CASES, indirect=["pairs"])
def test_no_finding_is_clear(kind, seed, pairs, toy_text, make_model, make_hf, tmp_path):
    heard = assert_no_claim(kind, seed, pairs, toy_text, make_model, make_hf, tmp_path)
    if kind == "lstm":
        assert {analysis.name for analysis in ANALYSES} <= heard
