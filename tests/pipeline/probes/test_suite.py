import dataclasses
import json
import random
import threading
import time
from collections import Counter
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

from lm_dynamics.core.errors import CheckpointError, SettingError, collected_warnings
from lm_dynamics.models.cores import side_by_side
from lm_dynamics.models.recurrent.network import RecurrentNetwork
from lm_dynamics.pipeline.probes.probe_set import divide
from lm_dynamics.pipeline.probes.tagger_tasks import Skipped, TaggerStore, hanta_task
from lm_dynamics.text.corpus import HeldOut
from lm_dynamics.text.reading import parse_text

SIMILARITIES = ("svcca", "fixed_rank_cca", "pwcca", "cka")


def reshaped(model, **changes):
    architecture = dataclasses.replace(model.network.architecture, **changes)
    return dataclasses.replace(model, network=RecurrentNetwork.from_seed(architecture, 0))


@pytest.mark.parametrize("level", ["word", "char"])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_every_kind_of_model_gets_every_measure(prepare, make_model, values, cell, level):
    model = make_model(cell, level=level)
    suite = prepare(model)
    measured = values(suite.measure(model).rows)
    groups, controls = ("pos", "next_pos", "topic"), ("", "untrained", "misaligned")
    for key in product(SIMILARITIES, (-1, 0, 1), groups, controls):
        assert 0 < measured[key] < 1
    for what, group in product(
        ("gradient", "input_gradient", "activation"), ("all", "open", "closed")
    ):
        assert 8**-0.5 < measured[f"{what}_concentration", 1, group, ""] < 1
        assert -1 < measured[f"{what}_frequency_correlation", 1, group, ""] < 1
    assert json.loads(json.dumps(suite.summary))["skipped"] == {}


def test_words_carry_their_frequency_tag_and_class(suite, make_model, held_out, toy_tag):
    words = suite.measure(make_model()).words.set_index("word")
    assert words["tag"].to_dict() == {word: toy_tag(word) for word in words.index}
    assert words["frequency"].to_dict().items() <= held_out.word_counts.items()
    assert list(words.loc[["the", "saw", "."], "word_class"]) == ["closed", "open", ""]
    probe_set = suite.probe_set
    assert probe_set.frequencies == tuple(map(held_out.word_counts.get, probe_set.words))
    assert set(probe_set.topics) == {document.name for document in held_out.documents}


def test_taggers_beat_their_baselines(suite):
    pos, topic = (suite.summary["taggers"][name] for name in ("pos", "topic"))
    assert suite.summary["pos_source"] == "treebank toy.conllu"
    assert pos["accuracy"] > 0.98 > 0.4 > pos["majority_baseline"]
    assert topic["accuracy"] > topic["per_word_baseline"] > topic["majority_baseline"]


def test_numbers_are_the_same_amid_training_and_from_saved_text_and_nothing_is_disturbed(
    suite, prepare, make_model, held_out, tmp_path, monkeypatch
):
    def generators():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return (
            random.getstate(),
            numpy_state[1].tolist(),
            numpy_state[2],
            torch.get_rng_state().tolist(),
        )

    model = make_model(seed=7)
    expected = suite.measure(model)
    held_out.save(tmp_path)
    monkeypatch.setenv("LM_DYNAMICS_CACHE", str(tmp_path / "empty"))  # so the taggers train again
    model.network.train()
    torch.manual_seed(123)
    before = generators()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        measured = prepare(model, HeldOut.load(tmp_path)).measure(model)
    assert measured.rows == expected.rows != [] and not expected.words.empty
    pd.testing.assert_frame_equal(measured.words, expected.words)
    assert generators() == before
    assert model.network.training
    assert all(weight.grad is None for weight in model.network.parameters())


def test_the_data_seed_decides_the_probe_set(suite, prepare, held_out):
    same, other = (prepare(text=dataclasses.replace(held_out, seed=n), taggers=[]) for n in (0, 1))
    assert same.summary["fingerprint"] == suite.summary["fingerprint"]
    assert other.summary["fingerprint"] != suite.summary["fingerprint"]


def test_own_labels_get_the_controls_of_pos(
    prepare, make_model, treebank, held_out, tmp_path, values
):
    sentences = held_out.documents[0].sentences
    lines = ("".join(f"{w}\t{'LONG' if len(w) > 4 else 'O'}\n" for w in s.words) for s in sentences)
    (tmp_path / "long.tsv").write_text("\n".join(lines))
    labels = {
        "long": str(tmp_path / "long.tsv"),
        "definite": {"path": str(treebank), "column": "Definite"},
    }
    suite = prepare(labels=labels, taggers=[], shuffled=True)
    measured = values(suite.measure(make_model()).rows)
    for name, count in (("long", 2), ("definite", 3)):
        assert suite.summary["taggers"][name]["accuracy"] > 0.98
        assert suite.summary["taggers"][name]["labels"] == count
        controls = ("", "untrained", "misaligned", "shuffled")
        assert len({measured["svcca", 1, name, control] for control in controls}) == 4


def test_english_without_a_treebank_is_labelled_by_hanta(prepare, hold_out, held_out, toy_tag):
    suite = prepare(text=hold_out(held_out.documents[:2]), treebank=None, taggers=["pos"])
    assert suite.summary["pos_source"] == "HanTa (model-labelled)"
    pairs = zip(suite.probe_set.words, suite.probe_set.tags, strict=True)
    assert np.mean([toy_tag(word) == tag for word, tag in pairs]) > 0.9


def test_one_document_that_is_not_english_gets_no_tagger(prepare, make_model, hold_out):
    model = make_model(level="char")
    text = hold_out(
        parse_text("Der alte Bauer sah einen Hund und ging heim. " * 300, model.tokenizer)
    )
    with collected_warnings() as warnings:
        suite = prepare(model, text, treebank=None)
    assert set(suite.summary["skipped"]) == {"pos", "next_pos", "topic"}
    assert "probes.treebank=" in warnings[0]
    assert "data.document_separator=" in warnings[2]
    assert {row.group for row in suite.measure(model).rows} == {"all"}


def test_a_treebank_of_another_language_is_warned_of(prepare, make_model, hold_out):
    model = make_model(level="char")
    text = hold_out(
        parse_text("Der alte Bauer sah einen Hund und ging heim. " * 300, model.tokenizer)
    )
    with collected_warnings() as warnings:
        prepare(model, text, taggers=["pos"])
    assert any("pos tagger has never seen 90%" in warning for warning in warnings)


@pytest.mark.parametrize("treebank_setting", [{}, {"treebank": None}])
@pytest.mark.parametrize("text", ["The farmer.", "The old farmer saw a horse near the river."])
def test_next_to_no_text_skips_everything(prepare, make_model, hold_out, text, treebank_setting):
    model = make_model()
    suite = prepare(model, hold_out(parse_text(text, model.tokenizer)), **treebank_setting)
    assert {"concentration", "topic"} < set(suite.summary["skipped"])
    assert suite.measure(model) == ([], {})


def test_few_words_for_each_unit_are_warned_of(prepare):
    with collected_warnings() as warnings:
        prepare(words=100)
    assert any("only 9 for each unit" in warning for warning in warnings)


def test_a_model_without_a_decoder_gets_all_but_the_gradients(suite, prepare, make_model):
    model = reshaped(make_model(), decoder=False)
    bare = prepare(model)
    assert list(bare.summary["skipped"]) == ["gradient"]
    everything = Counter(row.metric for row in suite.measure(make_model()).rows)
    expected = {metric: n for metric, n in everything.items() if "gradient" not in metric}
    del expected["word_surprisal"]
    assert Counter(row.metric for row in bare.measure(model).rows) == expected


def test_a_one_hot_input_is_no_embedding(prepare, make_model):
    model = reshaped(make_model(level="char"), embedding_size=None)
    assert {row.layer for row in prepare(model).measure(model).rows} == {None, 0, 1}


def test_a_dead_layer_gives_no_rows_rather_than_nan(suite, make_model, values):
    model = make_model()
    for weight in model.network.cells[1].parameters():
        weight.data.zero_()
    measured = values(suite.measure(model).rows)
    assert np.isfinite(list(measured.values())).all()
    assert measured["svcca_directions", 1, "", ""] == 0
    assert ("svcca", 1, "pos", "") not in measured
    assert ("svcca", 0, "pos", "") in measured


def test_a_model_with_another_vocabulary_is_refused(suite, make_model):
    with pytest.raises(CheckpointError, match="another vocabulary"):
        suite.measure(make_model(level="char"))


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_numbers(suite, make_model, values):
    model = make_model()
    expected = values(suite.measure(model).rows)
    model.network.cuda()
    assert values(suite.measure(model).rows) == pytest.approx(expected, abs=2e-3)


def test_the_built_in_probes_give_the_same_when_run_as_a_users_own(suite, prepare, make_model):
    model = make_model()
    own = prepare(taggers=[], min_occurrences=9999, max_occurrences=9999)
    assert own.measure(model).rows == []
    probes = [probe for _, probe in suite.built_in]
    own = prepare(taggers=[], min_occurrences=9999, max_occurrences=9999, extra=probes)
    measured, expected = own.measure(model), suite.measure(model)
    assert measured.rows == expected.rows and len(measured.words) > 5
    pd.testing.assert_frame_equal(measured.words, expected.words)


def test_a_second_table_of_words_is_refused(suite, prepare, make_model):
    words = suite.measure(make_model()).words
    with pytest.raises(SettingError, match="another probe already has"):
        prepare(extra=[lambda model, probe_set: [words]]).measure(make_model())


def test_float32_is_strict_for_as_long_as_any_tagger_trains(prepare, monkeypatch):
    """The switch is the whole process's, so no tagger may be the one to put it back."""
    switch, seen = torch.backends.mkldnn.matmul, []

    def obtain(*_):
        seen.append(switch.fp32_precision)
        raise Skipped("It is not needed.")

    monkeypatch.setattr(TaggerStore, "obtain", obtain)
    before, switch.fp32_precision = switch.fp32_precision, "bf16"
    try:
        prepare()
        assert (set(seen), switch.fp32_precision) == ({"ieee"}, "bf16")
    finally:
        switch.fp32_precision = before


def test_a_failure_elsewhere_stops_hanta_within_a_passage(held_out, make_settings, monkeypatch):
    task = hanta_task(held_out.documents, divide(held_out.documents, make_settings(), 0))
    started, passages = threading.Event(), []

    def tag(sentences):
        passages.append(started.set())
        time.sleep(0.2)
        return []

    def fail():
        raise KeyError(started.wait(20))

    monkeypatch.setattr("lm_dynamics.text.english.tag", tag)
    monkeypatch.setattr("lm_dynamics.models.cores.cores", lambda: 2)
    with pytest.raises(KeyError):
        side_by_side(lambda work: work(), [fail, task.examples])
    assert 0 < len(passages) < 10
