import numpy as np
import pandas as pd
import pytest
import torch

import lm_dynamics
from lm_dynamics.analyses.recall.probe import RecallProbe, common_tokens
from lm_dynamics.core.metrics import Row
from lm_dynamics.study.verdicts import run_statistics
from lm_dynamics.text.reading import parse_text, read_text
from tests.conftest import contents, findings
from tests.training.test_resume import Crash, assert_same_run

ABOUT = {"sequences": 16, "length": 50, "common_tokens": 99, "source": "", "chance": 9, "seed": 0}


def measure(model, common, pairs=8):
    probe = RecallProbe(model, common, "", pairs, seed=0)
    rows = [row for row in probe(model) if isinstance(row, Row)]
    return probe, {(r.metric, r.group, r.control): r.value for r in rows}, probe.heads(model)


@pytest.mark.parametrize(("context", "start"), [(256, "<|end|>"), (41, "<|end|>"), (24, "none")])
def test_losses_and_heads_are_those_of_the_librarys_own_outputs(make_hf, context, start):
    module, tokenizer = make_hf(max_position_embeddings=context)
    model = lm_dynamics.load(module, tokenizer, start_token=start)
    probe, measured, heads = measure(model, np.arange(1, 300), pairs=2)
    n, shift = probe.summary.length, int(start != "none")
    assert n == min(50, (context - shift) // 2)
    repeated, others = probe.rows[:4], probe.rows[4:]
    assert (repeated[:, :n] == repeated[:, n:]).all()
    assert all(len(set(row)) == 2 * n for row in others)
    module.set_attn_implementation("eager")
    ids = torch.tensor([[0] * shift + row for row in probe.rows.tolist()])
    with torch.no_grad():
        output = module(ids, output_attentions=True)
    log_p = output.logits.log_softmax(-1)

    def loss(rows, first):
        places = range(shift + first + 1, shift + first + n)
        return np.mean([-log_p[row, t - 1, ids[row, t]] for row in rows for t in places])

    gains = loss(range(4), 0) - loss(range(4), n), loss(range(4, 8), 0) - loss(range(4, 8), n)
    ours = measured["recall_gain", "", ""], measured["recall_gain", "", "other_tokens"]
    assert ours == pytest.approx(gains, abs=1e-4)
    assert len(heads) == 4
    for head in heads.itertuples():
        weights = output.attentions[head.layer][:, head.unit, shift:, shift:].numpy()
        previous = np.mean([weights[:4, t, t - 1] for t in range(1, 2 * n)])
        after = np.array([weights[:, t, t - n + 1] for t in range(n, 2 * n)])
        assert (head.previous_token, head.induction, head.induction_control) == pytest.approx(
            (previous, after[:, :4].mean(), after[:, 4:].mean()), abs=1e-5
        )


def test_a_model_without_context_gains_nothing_and_has_no_heads(make_model):
    model = make_model(level="char")
    model.network.decoder.weight.data.zero_()
    model.network.decoder.bias.data = torch.linspace(0, 5, len(model.vocabulary))
    _, measured, heads = measure(model, np.arange(2, len(model.vocabulary)))
    assert measured["recall_gain", "", ""] == measured["recall_gain", "", "other_tokens"] == 0
    assert heads.empty


def test_the_tokens_are_the_texts_commonest_known_ones(make_model):
    model = make_model()
    text = parse_text("river zzz zzz zzz zzz horse river river horse old", model.tokenizer)
    assert model.vocabulary.decode(common_tokens(model.codec, text)) == ["river", "horse", "old"]
    assert model.vocabulary.decode(common_tokens(model.codec, []))[:2] == ["The", "A"]


@pytest.mark.parametrize(
    ("last", "control", "step"), [(3, 0, 100), (3, 2.95, None), (0.3, 0, None)]
)
def test_recall_is_dated_only_if_it_beats_its_control_and_its_error(made_up, last, control, step):
    curves = {
        ("recall_gain", None, "", ""): {0: 0.0, 10: 0.01, 100: last, 200: last},
        ("recall_gain", None, "", "other_tokens"): {200: control},
        ("recall_standard_error", None, "", ""): {200: 0.2},
    }
    finding = findings(made_up(curves, probes={"recall": ABOUT}))["recall_gain"]
    assert (finding.step, finding.clear) == (step, bool(step))


@pytest.mark.parametrize(
    ("steps", "second", "clear"), [([0, 9], 1.0, False), ([9], 1.0, True), ([9], 9.5, False)]
)
def test_recall_that_was_there_from_the_start_is_not_denied_or_dated(made_up, steps, second, clear):
    values = {("recall_gain", None, "", ""): 3.0, ("recall_gain", None, "", "other_tokens"): 0.0}
    values |= {
        ("recall_standard_error", None, "", ""): 0.1,
        ("recall_loss", None, "second", ""): second,
    }
    curves = {key: dict.fromkeys(steps, value) for key, value in values.items()}
    finding = findings(made_up(curves, probes={"recall": ABOUT}))["recall_gain"]
    assert (finding.step, finding.clear) == (None, clear)
    assert "no clear recall" not in finding.sentence


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "previous", "induction"),
    [
        ("openai-community/gpt2", (4, 11), {(5, 5), (6, 9), (7, 10), (5, 1), (7, 2)}),
        ("EleutherAI/pythia-14m", (2, 2), {(3, 1), (3, 3)}),
    ],
)
def test_published_models_have_their_known_heads(name, previous, induction, shared_data):
    model = lm_dynamics.load(f"hf:{name}")
    text = read_text(shared_data / "wikitext-2" / "valid.txt", model.tokenizer)
    _, measured, heads = measure(model, common_tokens(model.codec, text))
    heads = heads.set_index(["layer", "unit"])
    assert heads["previous_token"].idxmax() == previous
    assert set(heads["induction"].nlargest(len(induction)).index) == induction
    assert heads["induction_control"].max() < 0.05
    assert abs(measured["recall_gain", "", "other_tokens"]) < 1
    if "gpt2" in name:
        assert heads["previous_token"].max() > 0.97
        assert measured["recall_gain", "", ""] > 9  # rarer tokens would give more
        assert measured["recall_loss", "second", ""] < 0.5


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_recall_arises_in_a_transformer_that_is_trained_to_copy(train, tmp_path, legible):
    rng, words = np.random.default_rng(0), [a + b for a in "bdfgkl" for b in "aeiouyhw"]
    runs = (rng.choice(words, rng.integers(5, 15), replace=False).tolist() for _ in range(12_000))
    (tmp_path / "copy.txt").write_text("".join(" ".join(run * 3) + "\n\n" for run in runs))
    overrides = f"""data.path={tmp_path / "copy.txt"} model=transformer model.hidden_size=48
    model.num_layers=2 model.heads=2 model.context=32 model.dropout=0 trainer.batch_size=32
    trainer.max_steps=1000 trainer.validate_every=1000 probes.taggers=[]
    probes.steps=[0,10,30,100,200,300,400,600,800,1000]"""
    run = train(tmp_path / "run", *overrides.split())
    tables = lm_dynamics.Results.read(run).tables
    gain, said = lm_dynamics.Results(tables).curve("recall_gain"), findings(tables, "recall")
    assert gain[:3].abs().max() < 0.1 and gain[1000] > 1.5
    assert all(each.clear and each.step > 30 for each in said.values()) and len(said) == 3
    assert said["induction_head"].units[0][0] == 1 and said["previous_token_head"].units[0][0] == 0
    studied = run_statistics(lm_dynamics.Results(tables), with_onsets=True)
    assert studied.set_index("part")["unmet"]["gate-recall"] == ""
    assert 30 < studied.set_index("item")["value"]["recall"] < 1000
    drawn = {plot.name: figure for plot, _, figure in contents(tables).figures()}
    legible({name: drawn[name] for name in ("recall", "attention_heads")})


@pytest.mark.usefixtures("no_report")
def test_a_transformers_run_is_undisturbed_and_gives_the_same_resumed_and_afterwards(
    train, toy_text, tmp_path
):
    small = f"""model=transformer model.hidden_size=16 model.level=char trainer.max_steps=4
    probes.taggers=[] probes.words=100 probes.ngram_tokens=100 probes.concentration_tokens=1000
    probes.steps=[0,2,4] data.path={toy_text / "story-00.txt"}"""
    whole = train(tmp_path / "whole", *small.split())
    with pytest.raises(MemoryError):  # the rows of step 2 are then ahead of last.ckpt
        train(tmp_path / "broken", *small.split(), watchers=[Crash(3)])
    assert_same_run(whole, broken := train(tmp_path / "broken", *small.split(), "resume=true"))
    assert (whole / "heads.csv").read_text() == (broken / "heads.csv").read_text()
    bare = train(tmp_path / "bare", *small.split(), "probes.enabled=false")
    weights = (lm_dynamics.load(run).network.state_dict() for run in (whole, bare))
    torch.testing.assert_close(*weights, atol=0, rtol=0)

    live = lm_dynamics.Results.read(whole)
    last = lm_dynamics.analyze(bare / "checkpoints" / "last.ckpt", preset="none", probe=True)
    pd.testing.assert_frame_equal(last.heads, live.heads.query("step == 4").reset_index(drop=True))
    for key in [
        ("recall_gain",),
        ("ngram_correlation", None, "5"),
        ("word_surprisal", None, "all"),
    ]:
        assert last.curve(*key).to_dict() == {4: pytest.approx(live.curve(*key)[4])}
