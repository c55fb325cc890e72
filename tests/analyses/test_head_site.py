"""`analysis.site=head` through the map, ablation, effects and the report."""

import copy
import re

import numpy as np
import pytest
import torch
from matplotlib.text import Text

import lm_dynamics
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.analyses.effects import sweep
from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.pairs import PairSet
from lm_dynamics.models.units import holding
from lm_dynamics.pipeline.passages import spaces_named
from tests.conftest import LITTLE_FUNCTION, contents

# Layer 0 has two state-space heads, layer 2 four of attention, and layers 1 and 3 none.
HYBRID = {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4, "n_groups": 1, "head_dim": 4}
HYBRID |= {"num_attention_heads": 4, "num_key_value_heads": 2, "mamba_num_heads": 2}
HYBRID |= {"mamba_head_dim": 16, "ssm_state_size": 4, "chunk_size": 16}
HEADS = [(0, 0), (0, 1), (2, 0), (2, 1), (2, 2), (2, 3)]


@torch.no_grad()
def read_by(model, projection, ids):
    seen = []
    with projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(torch.tensor([ids]))
    return seen[0][0].numpy()


@pytest.fixture(scope="module")
def of_llama(make_hf, analyse):
    theirs, tokenizer = make_hf(
        "llama", num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=3
    )
    settings = {"site": "head", "layer": 1, "ablate": [2], "connectivity": True, "warmup": 20}
    return (
        theirs,
        tokenizer,
        analyse(
            lm_dynamics.load(theirs, tokenizer), passage_tokens=100, ranking_tokens=None, **settings
        ),
    )


@pytest.fixture(scope="module")
def of_hybrid(make_hf, small, toy_text, tmp_path_factory):
    """A series of two snapshots."""
    folder = tmp_path_factory.mktemp("hybrid")
    for step in (1, 2):
        theirs, tokenizer = make_hf("nemotron_h", seed=step, **HYBRID)
        theirs.save_pretrained(folder / f"checkpoint-{step}")
    tokenizer.save_pretrained(folder)
    settings = {
        "site": "head",
        "connectivity": True,
        "untrained": True,
        "resamples": 5,
        "warmup": 8,
    }
    settings |= {"function": ["features", "effects"], "effect_pairs": 4, "random_groups": 9}
    settings = small(passage_tokens=30, **settings | LITTLE_FUNCTION).model_dump()
    return lm_dynamics.analyze(folder, toy_text / "story-00.txt", **settings)


def test_a_heads_curve_is_the_length_of_the_change_in_its_slice(of_llama):
    theirs, _, tables = of_llama
    projection, lengths = theirs.model.layers[1].self_attn.o_proj, []
    for trial in tables["trials.jsonl"].itertuples():
        true, *others = (
            read_by(theirs, projection, trial.prefix_ids + context + trial.shared_ids)[-35:]
            for context in (trial.context_ids, *trial.random_context_ids)
        )
        lengths += list(np.linalg.norm((np.array(others) - true).reshape(-1, 35, 4, 4), axis=3))
    curves = tables["curves.npz"]
    expected = np.mean(lengths, 0) / curves["deviation_1"]
    np.testing.assert_allclose(curves["difference_1"], expected.T, atol=1e-4)
    assert tables["activations.npz"]["state_1"].shape[1] == 4
    assert tables["summary.json"]["widths"] == [4, 4, 4]


def test_a_group_of_heads_is_held_in_each_of_its_layers(of_llama):
    theirs, tokenizer, tables = of_llama
    groups, units = tables["summary.json"]["ablation"]["groups"], tables["units.csv"]
    assert groups["named"] == [[1, 2]]
    assert groups["slowest"] == sorted(units.nlargest(2, "area")[["layer", "unit"]].values.tolist())
    prefix = tables["trials.jsonl"].prefix_ids[0]
    ids = torch.tensor([prefix + tokenizer.convert_tokens_to_ids(tables["passages.jsonl"][0])])

    @torch.no_grad()
    def score(heads):
        model = copy.deepcopy(theirs)
        for layer, head in heads:
            mean, part = (
                torch.tensor(tables["curves.npz"][f"mean_{layer}"]),
                slice(4 * head, 4 * head + 4),
            )

            def hold(_, inputs, mean=mean, part=part):
                inputs[0][:, len(prefix) :, part] = mean[part]

            model.model.layers[layer].self_attn.o_proj.register_forward_pre_hook(hold)
        scores = model(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])
        return scores[0, len(prefix) :, 0]

    # The named group is scored on every token, and the others on all final ones.
    draws = (
        tables["ablation_draws.csv"]
        .query("kind == 'group' and draw == 0")
        .set_index(["group", "tokens"])
    )
    change = (score([(1, 2)]) - score([])).mean().item()
    assert draws["delta_log_p"]["named", "all"] == pytest.approx(change, abs=1e-5) != 0
    is_final = ids[0, len(prefix) + 2 :] == tokenizer.convert_tokens_to_ids(".")
    fixed = tables["ablation_draws.csv"].query(
        "group == 'slowest' and kind == 'fixed' and tokens == 'final'"
    )
    spread = fixed[[len(set(re.findall(r"(\d):", units))) == 2 for units in fixed["units"]]].iloc[0]
    heads = [tuple(map(int, head.split(":"))) for head in spread["units"].split()]
    change = (score(heads) - score([]))[:-1][is_final].mean().item()
    assert spread["delta_log_p"] == pytest.approx(change, abs=1e-5) != 0


def test_a_head_is_ranked_among_all_heads_and_so_one_of_twelve_never_stands_out(of_llama):
    """It is among its own controls, which is what makes the rank an exact test."""
    tables = of_llama[2]
    draws = tables["ablation_draws.csv"].query(
        "group == 'named' and kind == 'fixed' and tokens == 'all'"
    )
    assert set(draws["units"]) == {f"{layer}:{head}" for layer in range(3) for head in range(4)}
    row = tables["ablation.csv"].query("group == 'named' and tokens == 'all'").iloc[0]
    assert set(draws.query("units == '1:2'")["delta_p"]) == {row["subset_delta_p"]}
    assert row["fixed_rank"] == 1 + (draws["delta_p"] <= row["subset_delta_p"]).sum()


def test_a_hybrid_has_the_heads_of_each_layer_and_gates_only_in_its_scans(of_hybrid):
    assert (of_hybrid.about.widths, of_hybrid.about.layer) == ([2, 0, 4, 0], 2)
    for table in ("units", "over_training", "unit_effects", "unit_features"):
        places = of_hybrid[table][["layer", "unit"]].drop_duplicates().itertuples(index=False)
        assert list(places) == HEADS, table
    assert of_hybrid.units["gate_timescale"].notna().tolist() == [True] * 2 + [False] * 4
    assert of_hybrid.curves_over_training["difference_2"].shape == (2, 4, 35)
    assert not of_hybrid["findings"]["clear"].any()


def test_the_report_on_heads_says_head_unless_a_users_name_says_unit(of_hybrid, legible):
    report, ours = contents(of_hybrid.tables), {each.name for each in ANALYSES if each.of_units}
    plots = {
        plot.name for name, section in report.sections if name in ours for plot in section.plots
    }
    drawn = [each for each in report.figures() if each[0].name in plots]
    figures = {plot.name: figure for plot, _, figure in drawn}
    said = [
        finding.sentence + finding.question
        for finding in report.findings
        if finding.analysis in ours
    ]
    said += [plot.title + plot.caption(rows, of_hybrid) for plot, rows, _ in drawn]
    said += [plot.title + plot.reading for plot in report.plots if plot.name in plots]
    said += [text.get_text() for figure in figures.values() for text in figure.findobj(Text)]
    assert not [text for text in said if re.search(r"(?i)\bunits?\b", text)]
    assert any("slowest heads are head" in text for text in said)
    legible({"head_areas": figures["head_areas"]})
    renamed = {"unit_effects.csv": of_hybrid.unit_effects.assign(task="unit nouns")}
    assert any("slowest units" in f.sentence for f in contents(of_hybrid.tables | renamed).findings)


def test_a_mamba_heads_gate_timescale_is_its_planted_decay(make_hf, analyse):
    shape = {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 16}
    theirs, tokenizer = make_hf("mamba2", num_hidden_layers=1, **shape)
    mixer, planted = theirs.backbone.layers[0].mixer, torch.tensor([2.0, 5, 12, 40])
    with torch.no_grad():
        mixer.in_proj.weight[-4:] = 0
        mixer.dt_bias.fill_(np.log(np.e - 1))  # so that each step is 1
        mixer.A_log.copy_(-planted.log())
    model = lm_dynamics.load(theirs, tokenizer)
    settings = {"warmup": 8, "random_contexts": 1, "find_counters": False}
    np.testing.assert_allclose(
        analyse(model, site="head", **settings)["units.csv"]["gate_timescale"], planted, 1e-3
    )
    assert analyse(model, **settings)["units.csv"]["gate_timescale"].isna().all()


def test_a_heads_effect_on_pairs_is_that_of_cutting_its_weights_and_is_scored_among_all(make_hf):
    theirs, tokenizer = make_hf()
    model = lm_dynamics.load(theirs, tokenizer)
    pairs = [
        (f"The {noun} is here.", f"The {noun} are here.") for noun in ("dog", "cat", "boy", "sea")
    ]
    sample = sweep.SweptPairs.of(PairSet.read(pairs, model).scored, np.random.default_rng(0))
    units = {space: [0, 1] for space in spaces_named(model.network, "head")}
    table = sweep.sweep(model.network, sample, units, holding, 0.1, []).set_index(["layer", "unit"])
    theirs.transformer.h[0].attn.c_proj.weight.data[8:] = 0
    intact, held, cut = (
        (rows["good"] - rows["bad"]).mean()
        for rows in (
            lm_dynamics.minimal_pairs(model, pairs),
            lm_dynamics.minimal_pairs(model, pairs, {0: [1]}, site="head"),
            lm_dynamics.minimal_pairs(lm_dynamics.load(theirs, tokenizer), pairs),
        )
    )
    change = table["margin_change"]
    assert [change[0, 1], held - intact] == pytest.approx([cut - intact] * 2, abs=1e-4)
    assert abs(cut - intact) > 1e-2
    np.testing.assert_allclose(table["margin_z"], (change - change.mean()) / change.std(ddof=0))
    pair = {"good": "The dog is", "bad": "The dog are", "donor": "The dogs"}
    head, dimension = (
        lm_dynamics.patch_pairs(model, [pair], {0: [1]}, site=s) for s in ("head", None)
    )
    assert head["patched"][0] == pytest.approx(head["margin"][0], abs=1e-5)  # both start "The"
    assert abs(head["patched"][1] - dimension["patched"][1]) > 1e-3


def test_heads_that_are_not_there_are_refused_by_name(make_hf, make_model, analyse):
    hybrid = lm_dynamics.load(*make_hf("nemotron_h", **HYBRID))
    for model, settings, message in [
        (make_model(), {}, r"no heads were found in this lstm.*\n.*hidden, cell"),
        (lm_dynamics.load(*make_hf("rwkv")), {}, r"no heads were found in this rwkv.*\n.*block"),
        (hybrid, {"layer": 1}, r"layer has no heads.*\n.*0, 2"),
        (hybrid, {"layer": 0, "ablate": [2]}, r"head 2, but layer 0 has heads 0 to 1"),
    ]:
        with pytest.raises(SettingError, match=message):
            analyse(model, site="head", **settings)
