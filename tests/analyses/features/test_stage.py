import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import lm_dynamics
from lm_dynamics.analyses import ProbeSettings
from lm_dynamics.analyses.features.report import features_over_training, unit_features
from lm_dynamics.analyses.features.sample import Sample, label_features, text_features
from lm_dynamics.analyses.features.stage import Features
from lm_dynamics.analyses.features.tables import FEATURES_OVER_TRAINING, UNIT_FEATURES
from lm_dynamics.analyses.over_training.tables import OVER_TRAINING
from lm_dynamics.analyses.timescales.tables import UNITS
from lm_dynamics.api.results import Results
from lm_dynamics.core.errors import DataError
from lm_dynamics.models.language_model import LanguageModel, Origin
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.models.units import Site
from lm_dynamics.pipeline.stages import run_stages
from lm_dynamics.text.labelled import read_treebank
from lm_dynamics.text.reading import parse_text
from lm_dynamics.text.running import RunningText
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary
from tests.conftest import drawn, findings

WORDS = ["ka", "mi", "lo", "tuna", "peri", "sola", "vendo", "rilasa"]
TOKENS = ["<unk>", "<eos>", '"', ".", *WORDS]
QUOTE_UNIT, WORD_UNIT = 3, 1


def quoting_text(seed=0, sentences=330):
    """Words at random. A quotation runs over a few of them, and a sentence is a paragraph."""
    rng, lines = random.Random(seed), []
    for _ in range(sentences):
        parts = [" ".join(rng.choices(WORDS, k=rng.randint(1, 7))) for _ in range(3)]
        lines.append(('{} " {} " {} .' if rng.random() < 0.6 else "{} {} {} .").format(*parts))
    return parse_text("\n".join(lines) + "\n", Tokenizer())


def hand_built(quotes=True, seed=0):
    """An LSTM of six units. One flips at each quotation mark, and one marks the word `rilasa`.

    The others hold a slow drift of their own, which no word affects.
    """
    network = RecurrentNetwork.from_seed(Architecture("lstm", len(TOKENS), len(TOKENS), (6,)), seed)
    rnn = network.cells[0].rnn
    with torch.no_grad():
        network.embedding.weight.copy_(torch.eye(len(TOKENS)))
        inputs, recurrent = rnn.weight_ih_l0.view(4, 6, -1), rnn.weight_hh_l0.view(4, 6, 6)
        bias, planted = rnn.bias_ih_l0.view(4, 6), [QUOTE_UNIT, WORD_UNIT]
        inputs.zero_(), rnn.bias_hh_l0.zero_()
        recurrent.mul_(6)
        recurrent[:, planted], recurrent[:, :, planted], bias[:, planted] = 0, 0, 0
        bias[1] += 3
        bias[:, WORD_UNIT] = torch.tensor([40.0, -40, 0, 40])
        inputs[2, WORD_UNIT, TOKENS.index("rilasa")] = float(quotes)
        # At a mark the cell forgets, and takes 1 if it was under a half, and otherwise -1.
        bias[:, QUOTE_UNIT] = torch.tensor([-40.0, 40, 20, 40])
        inputs[:2, QUOTE_UNIT, TOKENS.index('"')] = torch.tensor([80.0, -80]) * quotes
        recurrent[2, QUOTE_UNIT, QUOTE_UNIT] = -80
    return LanguageModel(network, Vocabulary(TOKENS), Tokenizer())


@pytest.fixture(scope="module")
def measure(make_job, small):
    def run(model, documents, earlier=(), words=12_288, **probes):
        job = make_job(model, documents, small(enabled=False, feature_words=words))
        job = replace(job, steps=[m.origin.step for m in (*earlier, model) if earlier])
        job.summary["kind"] = "analysis"
        return Results(run_stages([Features(ProbeSettings(**probes))], job, earlier))

    return run


@pytest.fixture(scope="module")
def planted(measure):
    results = measure(hand_built(), quoting_text())
    results.tables["summary.json"]["order_gain"] = 1.0  # its decoder is not planted
    return results


def test_a_selective_unit_of_a_model_that_has_learned_nothing_is_no_claim(planted):
    summary = planted.tables["summary.json"] | {"order_gain": 0.0}
    best = findings(planted.tables | {"summary.json": summary})["feature_of_unit"]
    assert (best.value, best.clear) == (1, False)


def test_exactly_the_planted_quote_unit_is_found(planted):
    rows = planted.unit_features.query("feature == 'inside_quotes' and selective")
    assert rows[["unit", "score", "beyond_word"]].values.tolist() == [[QUOTE_UNIT, 1.0, True]]
    assert set(planted.unit_features.query("selective").unit) == {QUOTE_UNIT}
    assert list(rows)[:6] == ["layer", "unit", "feature", "score", "control", "selective"]
    best = findings(planted.tables)["feature_of_unit"]
    assert (best.units, best.value, best.clear) == ([(0, QUOTE_UNIT)], 1, True)
    assert best.control == rows.control.item()
    assert f"inside quotes (AUC 1.00, control {best.control:.2f})" in best.sentence


def test_networks_that_only_drift_have_no_selective_unit(measure):
    measured = [measure(hand_built(False, seed), quoting_text(seed, 150)) for seed in range(4)]
    assert not any(each.rows(UNIT_FEATURES, selective=True).size for each in measured)


def untrained(cell, seed, width=32):
    network = RecurrentNetwork.from_seed(Architecture(cell, len(TOKENS), 16, (width,)), seed)
    return LanguageModel(network, Vocabulary(TOKENS), Tokenizer())


@pytest.mark.parametrize(("cell", "seed"), [("lstm", 0), ("lstm", 1), ("gru", 2)])
def test_an_untrained_model_has_no_selective_unit_though_its_units_follow_words(
    measure, cell, seed
):
    results = measure(untrained(cell, seed), quoting_text(seed, 150))
    assert results.unit_features.query("feature == 'word_length'").score.max() > 0.3
    (total,) = findings(results.tables).values()
    assert (total.measure, total.value, total.clear) == ("selective_units", 0, False)
    assert drawn(results.tables, unit_features) is None


def test_dead_units_have_no_features(measure):
    model = untrained("lstm", 0)
    with torch.no_grad():  # all but eight still pass on a trace of the word
        for weight in model.network.cells[0].rnn.all_weights[0][:2]:
            weight.view(4, 32, -1)[:, 8:] *= 1e-5
    results = measure(model, quoting_text(0, 150))
    assert set(results.unit_features.unit) == set(results.unit_passages.unit) == set(range(8))


def test_a_score_must_beat_its_control_by_more_than_its_own_noise(planted):
    rows = planted.unit_features
    assert (rows.selective == (rows.score_low > rows.control)).all()
    assert (rows.score_low <= rows.score).all() and (rows.score <= rows.score_high).all()


def with_slowest(results, unit, features=None):
    """The tables, with a map in which that unit is the slowest."""
    units = pd.DataFrame({"layer": [0], "unit": unit, "slow_rank": 1.0})
    features = results.unit_features if features is None else features
    return results.tables | {
        "units.csv": units.reindex(columns=UNITS.names),
        UNIT_FEATURES.file: features,
    }


def of_slowest(*arguments):
    return findings(with_slowest(*arguments), "features")["feature_of_slowest_unit"]


def test_a_leading_finding_says_what_the_slowest_unit_tracks(planted):
    quoting, marking = of_slowest(planted, QUOTE_UNIT), of_slowest(planted, WORD_UNIT)
    assert (quoting.units, quoting.value, quoting.clear) == ([(0, QUOTE_UNIT)], 1, True)
    assert quoting.lead is not None and "current word" not in quoting.sentence
    # Among so few words, untrained units follow the length of a word as closely.
    assert (marking.units, marking.clear) == ([(0, WORD_UNIT)], False)
    passed = planted.unit_features.assign(selective=True)
    assert "current word" in of_slowest(planted, WORD_UNIT, passed).sentence


def test_the_slowest_units_other_features_are_named_if_they_are_more_than_the_word(planted):
    rows = planted.unit_features
    quoting = rows.query(f"unit == {QUOTE_UNIT} and feature == 'inside_quotes'")
    rare = quoting.assign(feature="inside_brackets", score=0.85, strength=0.1)
    of_the_word = rare.assign(feature="pos=DET", within_word=0.55)
    sentence = of_slowest(planted, QUOTE_UNIT, pd.concat([rows, rare, of_the_word])).sentence
    assert "brackets" in sentence and "0.85" in sentence and "DET" not in sentence


def test_the_heat_map_starts_with_the_slowest_unit_and_colours_only_what_is_selective(planted):
    figure, rows = drawn(with_slowest(planted, QUOTE_UNIT), unit_features)
    selective = planted.unit_features.query("selective")
    assert rows.unit.iloc[0] == QUOTE_UNIT and len(rows) == len(planted.unit_features)
    assert rows.correlation.dropna().tolist() == selective.correlation.tolist()
    coloured = figure.axes[0].images[0].get_array()
    assert coloured[:, 0].compressed().tolist() == selective.correlation.tolist()


def test_a_series_features_share_only_their_place_with_its_timescales():
    """So that a plain merge of the two tables joins on nothing else."""
    shared = set(FEATURES_OVER_TRAINING.names) & set(OVER_TRAINING.names)
    assert shared == {"step", "layer", "unit"}


def test_a_unit_that_marks_one_word_has_nothing_left_without_word_means(planted):
    rows = planted.unit_features.query(f"unit == {WORD_UNIT}").set_index("feature")
    assert rows.score["word_length"] > 0.5 and not rows.beyond_word.any()
    assert rows.within_word.to_numpy() == pytest.approx((rows.measure == "auc") / 2, abs=1e-3)


def test_a_units_highest_passages_are_where_it_is_highest(planted):
    rows = planted.unit_passages.query(f"unit == {WORD_UNIT}")
    assert rows.end.tolist() == ["highest"] * 3 + ["lowest"] * 3
    assert (rows.word == "rilasa").tolist() == [True] * 3 + [False] * 3
    assert rows.value.tolist()[:3] == pytest.approx([np.tanh(1)] * 3, abs=1e-5)
    text = " ".join(RunningText(quoting_text()).words)
    assert all(row.before + row.word + row.after in text for row in rows.itertuples())


def test_a_series_gives_the_step_at_which_a_function_appears(measure):
    *earlier, last = (
        replace(hand_built(step >= 20), origin=Origin(step=step)) for step in (0, 10, 20, 30)
    )
    results = measure(last, quoting_text(), earlier)
    rows = results.features_over_training.query("feature == 'inside_quotes'")
    assert rows[["step", "selective"]].values.tolist() == [[s, s >= 20] for s in (0, 10, 20, 30)]
    assert findings(results.tables)["feature_of_unit"].step == 20
    _, shown = drawn(results.tables, features_over_training)
    assert shown.query("feature == 'inside_quotes'").correlation.tolist() == pytest.approx(
        (rows.correlation * np.sign(rows.correlation.iloc[-1])).tolist()
    )


@pytest.mark.parametrize("kind", ["word", "char", "subword"])
def test_scores_equal_a_plain_loop_over_passages(
    kind, measure, lively, make_hf, toy_documents, monkeypatch
):
    monkeypatch.setattr("lm_dynamics.analyses.features.stage._MOST_STATES", 1)
    if kind == "subword":
        network, tokenizer = make_hf(max_position_embeddings=72)
        model = lm_dynamics.load(network, vocab=tokenizer)
    else:
        model = lively(level=kind)
    documents, name = toy_documents[:2], model.network.state_names[-1]
    sample = Sample.of(RunningText(documents), model, 2048)
    assert (np.diff(sample.places.ravel()) > 0).all()
    states, words, start = [], [], model.tokenizer.start()
    for text in sample.encoded:
        read = model.states(start + model.vocabulary.decode(text.ids))[1][name][len(start) :]
        states += list(read[text.word_ends - 1])[-sample.places.shape[1] :]
        words += text.words[-sample.places.shape[1] :]
    states = np.array(states)
    rows = measure(model, documents, words=2048).unit_features.query("layer == 1")
    lengths = [stats.spearmanr(x, list(map(len, words))).statistic for x in states.T]
    assert rows.query("feature == 'word_length'").correlation.tolist() == pytest.approx(
        lengths, abs=1e-3
    )
    marks = np.isin(words, [",", "."])
    auc = stats.mannwhitneyu(states[marks], states[~marks]).statistic / marks.sum() / (~marks).sum()
    measured = rows.query("feature == 'pos=PUNCT'").score.to_numpy()
    assert measured == pytest.approx(np.maximum(auc, 1 - auc), abs=1e-3)


def test_words_that_end_in_one_token_share_its_state(lively, toy_documents):
    model = lively()
    sample = Sample.of(RunningText(toy_documents[:2]), model, 2000)
    ends = sample.encoded[0].word_ends
    ends[-3:] = ends[-3]
    cells = model.network.space(Site(0, "cell"))
    states = sample.states(model, [cells])[cells.site][: sample.places.shape[1]]
    assert (states[-3:] == states[-1]).all() and (states[-4] != states[-1]).all()


def test_quotes_and_brackets_are_open_from_their_marks_until_the_paragraph_ends():
    text = RunningText(parse_text('A “b (c [d] e). F” g "h (i\n\nj ) k\n', Tokenizer()))
    quoted, bracketed = (" ".join(np.array(text.words)[inside]) for inside in text.enclosed)
    assert quoted == '" b ( c [ d ] e ) . F " h ( i'
    assert bracketed == "( c [ d ] e ( i"


def test_positions_count_words_from_each_start(toy_documents):
    text = RunningText(toy_documents[:2])
    measured = text_features(text, np.arange(len(text.words)))
    sentences = [s.words for document in toy_documents[:2] for s in document.sentences]
    assert measured["sentence_position"].tolist() == [n for s in sentences for n in range(len(s))]
    sizes = [sum(len(s.words) for s in document.sentences) for document in toy_documents[:2]]
    assert measured["document_position"].tolist() == [n for size in sizes for n in range(size)]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ("1 2.5 _", ["x"]),
        ("O O PER", ["x=PER"]),
        ("_ _ B A", ["x=A", "x=B"]),
        ("_ _ 1 a", ["x=1", "x=a"]),
    ],
)
def test_numbers_are_one_feature_and_other_labels_one_each(labels, names):
    assert list(label_features("x", labels.split())) == names


def conllu(rows):
    lines = (
        f"{n}\t{word}\t_\t{tag}\t_\t{features}\t{head}\t{relation}\t_\t_\n"
        for n, (word, tag, features, head, relation) in enumerate(rows, 1)
    )
    return "".join(lines) + "\n"


def test_a_treebank_gives_depth_and_the_subjects_number_until_its_verb(tmp_path):
    rows = [
        ("The", "DET", "_", 2, "det"),
        ("keys", "NOUN", "Number=Plur", 7, "nsubj:pass"),
        ("that", "PRON", "_", 5, "obj"),
        ("he", "PRON", "Number=Sing", 5, "nsubj"),
        ("had", "VERB", "_", 2, "acl:relcl"),
        ("were", "AUX", "_", 7, "aux:pass"),
        ("lost", "VERB", "_", 0, "root"),
    ]
    (tmp_path / "t.conllu").write_text(conllu(rows))
    ((_, labels),) = read_treebank(tmp_path / "t.conllu")
    assert ("".join(labels["depth"]), "".join(labels["subject_number"])) == ("2133210", "_1101__")


def test_a_treebank_and_a_label_file_are_measured_on_their_own_words(measure, tmp_path):
    rng, trees, lines = random.Random(0), [], []
    for _ in range(300):  # a plural subject is quoted up to its verb
        is_plural = rng.random() < 0.5
        words = ['"' if is_plural else "ka", *rng.choices(WORDS, k=3), '"' if is_plural else "mi"]
        rows = [(word, "X", "_", 5, "dep") for word in words]
        rows[0] = (words[0], "NOUN", f"Number={'Plur' if is_plural else 'Sing'}", 5, "nsubj")
        trees.append(conllu([*rows[:4], (words[4], "VERB", "_", 0, "root")]))
        lines += [f"{word}\t{'RARE' if word == 'rilasa' else 'O'}" for word in words] + [""]
    (tmp_path / "t.conllu").write_text("".join(trees))
    (tmp_path / "own.tsv").write_text("\n".join(lines))
    files = {"treebank": str(tmp_path / "t.conllu"), "labels": {"own": str(tmp_path / "own.tsv")}}
    results = measure(hand_built(), quoting_text(), **files)
    perfect = results.unit_features.query("score == 1 and selective and correlation > 0")
    expected = {"inside_quotes": QUOTE_UNIT, "subject_number": QUOTE_UNIT, "own=RARE": WORD_UNIT}
    assert dict(zip(perfect.feature, perfect.unit, strict=True)) == expected
    sources = results.summary["features"]["measured_on"]
    assert (sources["pos=NOUN"], sources["depth"]) == ("t.conllu", "t.conllu")
    # Such files need no corpus, unlike the probes that share their settings.
    text = " ".join(RunningText(quoting_text()).words)
    whole = lm_dynamics.analyze(
        hand_built(), text, enabled=False, function="features", probes=files
    )
    assert "own=RARE" in set(whole.unit_features.feature)
    with pytest.raises(DataError, match="was not found"):
        measure(hand_built(), quoting_text(), treebank=str(tmp_path / "absent.conllu"))


def test_what_cannot_be_measured_gets_a_note(planted, measure):
    notes = " ".join(planted.summary["notes"])
    assert "not English" in notes and "inside_brackets, document_position." in notes
    short = measure(hand_built(), quoting_text(sentences=20))
    assert list(short) == ["summary"] and "were not measured" in short.summary["notes"][0]
    endless = parse_text(" ".join(random.Random(0).choices(WORDS, k=1500)), Tokenizer())
    assert measure(hand_built(), endless).unit_features.score.max() > 0.5
