import numpy as np
import pytest
import torch

import lm_dynamics
from lm_dynamics.core.errors import DataError, SettingError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
from lm_dynamics.pipeline.swaps import draw_swaps
from lm_dynamics.text.tokenizer import Tokenizer
from lm_dynamics.text.vocabulary import Vocabulary
from tests.conftest import LITTLE_FUNCTION, findings
from tests.pipeline.test_swaps import SHORT, plainly

TIME_CONSTANTS = np.array([2, 3, 5, 8, 12, 20, 40, 4.0])
MAMBA = {"num_heads": 8, "head_dim": 4, "state_size": 8, "n_groups": 1, "chunk_size": 16}


@pytest.fixture(scope="module")
def windows(toy_text):
    def run(model, text=toy_text / "story-00.txt", **settings):
        settings = {"preset": "windows", "normalisation_tokens": 200} | settings
        return lm_dynamics.analyze(model, text, **settings)

    return run


@pytest.fixture(scope="module")
def planted_mamba(make_hf):
    """One Mamba2 layer whose heads keep exp(-1 / T) of their state, whatever they read."""
    module, tokenizer = make_hf("mamba2", num_hidden_layers=1, **MAMBA)
    mixer = module.backbone.layers[0].mixer
    with torch.no_grad():
        mixer.in_proj.weight[-8:] = 0
        mixer.dt_bias.fill_(np.log(np.e - 1))
        mixer.A_log.copy_(-torch.tensor(TIME_CONSTANTS).log())
    return module, tokenizer


def test_an_lstms_planted_time_constants_come_back(plant, windows):
    model = plant((TIME_CONSTANTS * np.log(2)).tolist())
    model.network.cells[0].rnn.weight_hh_l0.data.zero_()  # or slow cells give fast ones a slow tail
    units = windows(model).windows
    np.testing.assert_allclose(units["time_constant"], TIME_CONSTANTS, rtol=0.1)
    np.testing.assert_allclose(units["gate_timescale"], TIME_CONSTANTS, rtol=0.1)
    assert set(units["better_fit"]) == {"exponential"}


def test_a_mamba2s_planted_time_constants_come_back(planted_mamba, windows, toy_documents):
    text = " ".join(w for d in toy_documents[:3] for s in d.sentences for w in s.words)
    results = windows(lm_dynamics.load(*planted_mamba), text, site="head")
    np.testing.assert_allclose(results.windows["time_constant"], TIME_CONSTANTS, rtol=0.1)
    np.testing.assert_allclose(results.windows["gate_timescale"], TIME_CONSTANTS, rtol=1e-3)
    assert findings(results.tables)["gates_against_windows"].value == pytest.approx(1)
    assert "head_windows" not in results


@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_the_windows_of_heads_and_dimensions_are_those_of_plain_passes(
    family, make_hf, make_job, toy_documents, analyse, small
):
    sizes = MAMBA if family == "mamba2" else {"num_attention_heads": 4, "num_key_value_heads": 2}
    module, tokenizer = make_hf(family, **sizes)
    model, seen = lm_dynamics.load(module, tokenizer), {}
    arrays = analyse(model, enabled=False, function=["windows"], **SHORT)["unit_windows.npz"]
    swaps = draw_swaps(make_job(model, toy_documents[:2], small(**SHORT)).material.text, 256)
    block = module.base_model.layers[1]
    reader = block.mixer.norm if family == "mamba2" else block.self_attn.o_proj
    reader.register_forward_pre_hook(lambda _, x: seen.update(head=x[0][0].unflatten(-1, (-1, 4))))
    block.register_forward_hook(lambda _, __, y: seen.update(block=y[0][..., None]))

    @torch.no_grad()
    def read(ids, site):
        module(torch.tensor([ids]), use_cache=False)
        return seen[site]

    for site in ("head", "block"):
        expected = plainly(swaps, lambda ids: read(ids, site))  # noqa: B023
        np.testing.assert_allclose(arrays[f"{site}_1"], expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["lstm", "llama", "mamba2"])
def test_an_untrained_model_has_no_learned_window_by_its_shape_alone(
    kind, make_model, make_hf, windows, monkeypatch
):
    """Even without the guard on models that make no use of order, which needs a decoder."""
    monkeypatch.setattr("lm_dynamics.analyses.windows.verdicts.has_learned", lambda _: True)
    sizes = {"initializer_range": 0.02} | (MAMBA if kind == "mamba2" else {})
    model = make_model(widths=(32, 32)) if kind == "lstm" else None
    model = model or lm_dynamics.load(*make_hf(kind, **sizes))
    results = windows(model, window_passages=16)
    assert not results["findings"]["clear"].any()
    assert "no clear learning" in findings(results.tables)["window_exponent"].sentence
    if kind == "llama":
        assert results.window_layers["exponent"].abs().max() < 0.25


def test_constant_units_have_no_window_and_are_in_no_mean(make_model, windows):
    model = make_model(widths=(8, 8))
    with torch.no_grad():
        for name, weights in model.network.cells[0].rnn.named_parameters():
            weights.view(4, 8, -1)[:, 2] = 0  # dead
            weights.view(4, 8, -1)[:, 5] *= "bias" in name  # settles at a constant
        for weights in model.network.cells[1].rnn.parameters():
            weights.zero_()
    results = windows(model)
    assert results.windows.dropna(subset="far")["unit"].tolist() == [0, 1, 3, 4, 6, 7]
    layers = results.window_layers.query("control == ''")
    assert layers["units"].tolist() == [6, 0]
    assert layers["far"].iloc[0] == pytest.approx(results.windows["far"].mean(), rel=1e-4)
    assert findings(results.tables)["window_exponent"].sentence.startswith("In layer 0")


def test_a_text_without_spaces_or_sentences_has_windows(windows):
    signs, tokenizer = list("春眠不覺曉處聞啼鳥夜來風雨聲"), Tokenizer(level="char")
    vocabulary = Vocabulary(["<unk>", tokenizer.eos_token, *signs])
    network = RecurrentNetwork.from_seed(Architecture("gru", len(vocabulary), 6, (8,)), 0)
    text = "".join(np.random.default_rng(0).choice(signs, 1200))
    results = windows(LanguageModel(network, vocabulary, tokenizer), text)
    assert (results.windows["near"] > 10 * results.windows["far"]).all()
    assert "swapped character" in results.findings()[0]


@pytest.fixture(scope="module")
def no_conjunctions(toy_text):
    return (toy_text / "story-00.txt").read_text().replace(", and", ". ")


def test_a_default_analysis_without_trials_gives_windows_and_says_why_there_is_no_map(
    make_model, windows, no_conjunctions
):
    results = windows(make_model(), no_conjunctions, preset="default", **LITTLE_FUNCTION)
    assert "units" not in results and len(results.windows) == 16
    assert any("analysis.conjunction" in warning for warning in results.summary["warnings"])
    assert findings(results.tables)["window_exponent"].lead is not None


@pytest.mark.parametrize(
    "asked", [{"preset": "timescales"}, {"preset": "paper"}, {"conjunction": "but"}]
)
def test_a_map_that_was_asked_for_still_stops_without_trials(
    asked, make_model, windows, no_conjunctions
):
    with pytest.raises(DataError, match="0 trials"):
        windows(make_model(), no_conjunctions, **{"preset": "default"} | asked)


@pytest.mark.parametrize(("preset", "cause"), [("windows", "too short"), ("default", "0 trials")])
def test_a_text_too_short_for_windows_is_refused(preset, cause, make_model, windows):
    with pytest.raises(DataError, match=cause):
        windows(make_model(), "The old farmer saw the river. " * 9, preset=preset)


def test_a_context_too_short_for_the_map_still_gives_windows(make_hf, windows):
    model = lm_dynamics.load(*make_hf(max_position_embeddings=24))
    little = LITTLE_FUNCTION | {"window_before": 64, "window_after": 32}
    results = windows(model, preset="default", **little)
    assert results.unit_windows["head_1"].shape == (2, 12)
    assert any("11 tokens before" in note for note in results.summary["notes"])
    with pytest.raises(SettingError, match="at most 24"):
        windows(model, preset="timescales")


@pytest.mark.slow
def test_pythias_windows_are_those_of_an_independent_trial(shared_data):
    text = shared_data / "anna_karenina.txt"
    results = lm_dynamics.analyze("hf:EleutherAI/pythia-14m", text, preset="windows")
    blocks = results.window_layers.query("site == 'block'")
    real, untrained = blocks.query("control == ''"), blocks.query("control != ''")
    assert real["exponent"].between(0.6, 1.4).all()
    assert untrained["exponent"].between(0.03, 0.24).all()
    assert real["far"].is_monotonic_increasing
    assert real["far"].iloc[[0, -1]].tolist() == pytest.approx([0.005, 0.042], rel=0.2)
    assert real["reliability"].iloc[-1] == pytest.approx(0.73, abs=0.1)
    heads = results.head_windows.set_index(["layer", "unit"])
    assert [heads["far"].min(), heads["far"].max()] == pytest.approx([0.005, 0.093], rel=0.2)
    assert results.summary["windows"]["head_reliability"] > 0.97
    assert heads.loc[(2, 2), "peak"] == 1
    assert heads["near"].idxmax() == (2, 2)
    assert results["findings"].loc[0, ["analysis", "clear"]].tolist() == ["windows", True]


@pytest.mark.slow
@pytest.mark.parametrize("before", [16, 200])
def test_only_the_trained_pythias_windows_fall_whatever_comes_before(before, shared_data):
    text = (shared_data / "anna_karenina.txt").read_text("utf-8-sig")[5000:300_000]
    settings = {"preset": "windows", "window_before": before, "window_passages": 128}
    results = lm_dynamics.analyze("hf:EleutherAI/pythia-14m", text, **settings)
    exponents = results.window_layers.query("site == 'block'").groupby("control")["exponent"]
    assert exponents.get_group("").between(0.6, 1.4).all()
    assert exponents.get_group("untrained").between(0.025, 0.245).all()


@pytest.mark.slow
def test_the_demo_lstms_far_windows_rank_its_cells_as_the_maps_areas_do(tmp_path):
    lm_dynamics.train(out=tmp_path / "demo", experiment="demo", probes="none")
    settings = {"preset": "timescales", "function": ["windows"]}
    results = lm_dynamics.analyze(tmp_path / "demo/checkpoints/best.ckpt", **settings)
    both = results.units.merge(results.windows, on=["layer", "unit"])
    rho = [rows["far"].corr(rows["area"], "spearman") for _, rows in both.groupby("layer")]
    assert rho == pytest.approx([0.94, 0.88], abs=0.06)
