"""What every kind of model must do, checked against a slow reading of the same weights."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import lm_dynamics
from lm_dynamics.analyses.timescales.curves import calibrate, measure_curves
from lm_dynamics.models.contrasts import margins
from lm_dynamics.models.pairs import PairSet, find_donors, holding_at_means, patched
from lm_dynamics.models.protocol import Network, checked_units, gathered
from lm_dynamics.models.units import Directions, Intervention, Site, UnitSpace, holding
from lm_dynamics.pipeline.passages import measure_activity
from lm_dynamics.pipeline.trials import Trial
from tests.conftest import LITTLE_FUNCTION
from tests.training.test_bodies import body

pytestmark = pytest.mark.usefixtures("like_a_large_model")

SMALL = {
    "trials": 10,
    "random_contexts": 3,
    "normalisation_tokens": 200,
    "resamples": 0,
    "passages": 3,
    "passage_tokens": 60,
    "matched_groups": 2,
    **LITTLE_FUNCTION,
}
RECURRENT = ["lstm", "gru", "rnn_tanh", "layer_norm_lstm", "projected_lstm"]
TRAINED_HERE = ["llama", "mamba2"]
KINDS = [*RECURRENT, "gpt2", "gpt_neox", "mamba", *TRAINED_HERE]


class LayerNormLSTM(lm_dynamics.Cell):
    """It has a `step` and nothing else."""

    kind, state_names, memory_gate = "layer_norm_lstm", ("hidden", "cell"), "forget"

    def __init__(self, input_size, width):
        super().__init__(input_size, width)
        self.mix = nn.Linear(input_size + width, 4 * width)
        self.gate_norm, self.cell_norm = nn.LayerNorm(4 * width), nn.LayerNorm(width)

    def step(self, x, state):
        i, f, g, o = self.gate_norm(self.mix(torch.cat([x, state[0]], -1))).chunk(4, -1)
        cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return (o.sigmoid() * self.cell_norm(cell).tanh(), cell), {"forget": f.sigmoid()}


def recurrent_reading(network, ids, edit, intact):
    """One token a call, through PyTorch's own module where the cell has one."""
    states = [[torch.zeros(1, c.width) for _ in c.state_names] for c in network.cells]
    outputs, logits = {layer: [] for layer in range(-1, len(states))}, []
    for time, token in enumerate(ids):
        outputs[-1].append(x := network.embedding.weight[token][None])
        for layer, (cell, state) in enumerate(zip(network.cells, states, strict=True)):
            if time == intact:  # the starting state
                state[0] = edit(layer, -1, state[0][0])[None]
            if (narrowing := cell.narrowing) is not None:  # a plain LSTM of low rank
                ih, hh, *biases, _ = cell.rnn.all_weights[0]
                state[:] = torch.lstm_cell(x, state, ih, hh @ narrowing, *biases)
            elif isinstance(getattr(cell, "rnn", None), nn.RNNBase):
                before = tuple(part[None] for part in state)
                after = cell.rnn(x[None], before if len(state) == 2 else before[0])[1]
                state[:] = [part[0] for part in (after if len(state) == 2 else [after])]
            else:
                state[:] = cell.step(cell.project(x), tuple(state))[0]
            if time >= intact:
                state[0] = edit(layer, time - intact, state[0][0])[None]
            outputs[layer].append(state[0])
            x = state[0] if narrowing is None else state[0] @ narrowing.T
        logits.append(network.decoder(x))
    return {layer: torch.cat(xs) for layer, xs in outputs.items()}, torch.cat(logits)


def plain_reading(network, ids, edit, intact):
    """One forward pass of `transformers`, with the blocks found by their usual names."""
    base, outputs = network.model.base_model, {}
    blocks = base.h if network.kind == "gpt2" else base.layers

    def watch(layer, block, inputs, output):
        outputs.setdefault(-1, inputs[0][0])
        outputs[layer] = (output if isinstance(output, torch.Tensor) else output[0])[0]
        for position, x in enumerate(outputs[layer][intact:]):
            x.copy_(edit(layer, position, x))

    with ExitStack() as stack:
        for layer, block in enumerate(blocks):
            stack.enter_context(block.register_forward_hook(partial(watch, layer)))
        return outputs, network.model(torch.tensor([ids]), use_cache=False).logits[0]


@torch.no_grad()
def slowly(network, row, prefix=(), silenced=None, edit=None):
    """Each layer's output after each token of `row`, and the scores of all but the first.

    `edit(layer, position, x)` gives what takes the place of an output.
    """

    def silence(layer, position, x):
        return x.index_fill(0, torch.tensor((silenced or {}).get(layer, []), dtype=int), 0)

    ids = [*prefix, *row]
    reading = recurrent_reading if network.kind in RECURRENT else plain_reading
    outputs, logits = reading(network, ids, edit or silence, len(prefix))
    scores = logits.log_softmax(1)[range(len(ids) - 1), ids[1:]]
    return {layer: x[len(prefix) :] for layer, x in outputs.items()}, scores[len(prefix) :]


@pytest.fixture(scope="module", params=KINDS)
def model(request, make_model, make_hf):
    if request.param in TRAINED_HERE:
        words, wide = make_model(), {"initializer_range": 0.3}
        network = body(request.param, len(words.vocabulary), context=256, heads=2, config=wide)
        return replace(words, network=network)
    if request.param not in RECURRENT:
        return lm_dynamics.load(*make_hf(request.param))
    made = make_model(request.param, widths=(8, 8))
    with torch.no_grad():  # so that every token and unit matters
        made.network.embedding.weight.mul_(15)
        made.network.decoder.weight.mul_(20)
    return made


def random_rows(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, 40, length).tolist() for length in lengths]


PREFIXES = pytest.mark.parametrize("prefix", [(), (5, 9, 4)])


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@PREFIXES
def test_rows_of_unequal_length_give_the_activations_of_each_alone(model, prefix):
    network, rows = model.network, random_rows(7, 2, 12)
    found = gathered(network.activations(rows, network.outputs, prefix=prefix))
    alone = [slowly(network, row, prefix)[0] for row in rows]
    for site in network.outputs:
        assert found[site].shape[1] == network.sites[site]
        close(found[site], torch.cat([each[site.layer] for each in alone]))


def test_chosen_positions_are_those_of_the_whole_reading_at_every_site(model):
    network, rows, at = model.network, random_rows(7, 2, 12), [[0, 6], [], [3, 4, 11]]
    whole = gathered(network.activations(rows, list(network.sites)))
    for site in network.sites:
        close(
            gathered(network.activations(rows, [site], at))[site], whole[site][[0, 6, 12, 13, 20]]
        )


@PREFIXES
def test_each_row_is_scored_with_its_own_units_silenced(model, prefix):
    first, second = random_rows(9, 5)
    rows, ablate = [first, first, second, first], [{}, {0: [1, 2]}, {1: [0]}, {0: [3], 1: [4, 7]}]
    held = holding([checked_units(model.network, units) for units in ablate])
    found = model.network.score(rows, prefix=prefix, interventions=held)
    for scores, row, silenced in zip(found, rows, ablate, strict=True):
        close(scores[1 : len(row)], slowly(model.network, row, prefix, silenced)[1])
        assert scores[0].isnan()
        assert scores[len(row) :].isnan().all()
    assert (found[0, 1:] - found[1, 1:]).abs().max() > 1e-3


def test_only_the_chosen_positions_are_scored_and_the_prefix_predicts_the_first(model):
    prefix, row = random_rows(4, 6)
    found = model.network.score([row], [[0, 3]], prefix)[0]
    close(found[[0, 3]], slowly(model.network, prefix + row)[1][[3, 6]])
    assert found[[1, 2, 4, 5]].isnan().all()


@PREFIXES
def test_continuations_equal_whole_rows_read_one_by_one(model, prefix):
    network, (a, b, c), (x, y) = model.network, random_rows(6, 3, 6), random_rows(4, 4, seed=1)
    sites = [site for site in network.sites if site.name in network.state_names]
    arguments = [a, b, a, c], [x, x, y, y], sites, 2, prefix
    found = list(network.continuations(*arguments))
    expected = gathered(Network.continuations(network, *arguments))
    assert sorted(torch.cat([c.positions for c in found]).tolist()) == sorted([*range(-2, 4)] * 4)
    close(gathered(found), expected)


def test_an_untrained_twin_follows_its_seed_and_spares_the_global_generator(model):
    before, rows = torch.get_rng_state(), random_rows(8)
    first, again, other = (model.network.untrained(seed) for seed in (1, 1, 2))
    assert torch.equal(before, torch.get_rng_state())
    assert (first.sites, first.describe()) == (model.network.sites, model.network.describe())
    scores = [network.score(rows)[0, 1:] for network in (first, again, other, model.network)]
    assert [torch.equal(scores[0], each) for each in scores[1:]] == [True, False, False]


PAIRS = [
    ("The farmer saw the river", "The farmer saw the house"),
    ("The farmer saw the river.", "The farmer built a river."),
    ("The farmer saw the old horse", "The farmer left"),
    ("A baker left", "The baker left"),
    ("The horse left", "The horse left"),
    ("The farmer saw the garden", "The farmer saw the river"),
]


def ids_of(model, sentence):
    """After the sentence start, which is the token that ends a text."""
    if model.codec.by_subword:
        return [0, *model.vocabulary.encode(model.tokenize(sentence)).tolist()]
    return [1, *model.vocabulary.encode(sentence.replace(".", " .").split()).tolist()]


def slow_totals(model, silenced=None):
    rows = [[ids_of(model, sentence) for sentence in pair] for pair in PAIRS]
    return np.array([[slowly(model.network, r, (), silenced)[1].sum() for r in p] for p in rows])


@pytest.mark.parametrize("silenced", [None, {0: [1, 2], 1: [4]}])
def test_pairs_and_words_are_scored_as_each_sentence_alone_is(model, silenced):
    found, expected = (
        lm_dynamics.minimal_pairs(model, PAIRS, silenced),
        slow_totals(model, silenced),
    )
    np.testing.assert_allclose(found[["good", "bad"]], expected, atol=1e-4, rtol=0)
    assert found.correct.tolist() == (expected[:, 0] > expected[:, 1]).tolist()

    words = PAIRS[1][0].split()
    scores = slowly(model.network, ids_of(model, PAIRS[1][0]), (), silenced)[1]
    ends = [len(ids_of(model, " ".join(words[: n + 1]))) - 1 for n in range(len(words))]
    bits = [-float(part.sum()) / np.log(2) for part in scores.tensor_split(ends[:-1])]
    rows = model.surprisal(["A baker", PAIRS[1][0]], silenced, boundary=False)
    rows = rows.query("sentence == 1")
    assert rows.word.tolist() == words
    np.testing.assert_allclose(rows.surprisal, bits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layer", [0, 1])
def test_units_that_are_swept_side_by_side_give_the_margins_of_each_alone(
    model, layer, monkeypatch
):
    monkeypatch.setattr("lm_dynamics.models.trees._CPU_NODES", 100)
    network, units = model.network, [0, 3, 5, 6, 7]
    rows = [pair.rows for pair in PairSet.read(PAIRS, model).pairs]
    site = network.ablated_site(Site(layer, network.state_names[-1]))
    found = margins(network, rows, holding([{network.space(site): [u]} for u in units]))
    for number in (1, 4):
        expected = -np.diff(slow_totals(model, {layer: [units[number]]}))[:, 0]
        np.testing.assert_allclose(found[number], expected, atol=1e-4, rtol=0)


def test_patching_every_unit_of_the_top_layer_gives_the_donors_answer(model):
    sentences = ["The old farmer saw", "The old farmer left"]
    donors = ["A young horse", "The small river"]
    pairs = [{"good": sentences[0], "bad": sentences[1], "donor": donor} for donor in donors]
    found = lm_dynamics.patch_pairs(model, pairs, {1: range(model.network.widths[1])})
    assert found.word.tolist() == ["The", "old", "farmer"] * 2
    assert found.patched[3] == pytest.approx(found.margin[3], abs=1e-4)  # the same "The"
    for donor, margin in zip(donors, found.query("position == -1").patched, strict=True):
        start, expected = len(ids_of(model, "The old farmer")), []
        for sentence in sentences:  # the donor predicts the first token, and no later one
            own = ids_of(model, sentence)
            first = slowly(model.network, [*ids_of(model, donor), own[start]])[1][-1]
            expected.append(float(first + slowly(model.network, own)[1][start:].sum()))
        assert margin == pytest.approx(expected[0] - expected[1], abs=1e-4)


class Plain:
    """A space's units the long way: as rows of a square basis, which is solved for each change."""

    def __init__(self, network, layer, kind):
        site, width = network.outputs[layer + 1], network.widths[layer]
        self.layer, self.basis = layer, torch.eye(width).double()
        self.space = UnitSpace(site, width // 2, size=2)
        if kind == "directions":  # five oblique ones, and then all that is orthogonal to them
            vectors = torch.randn(5, width, generator=torch.Generator().manual_seed(layer))
            self.basis = torch.cat([vectors, torch.linalg.svd(vectors).Vh[5:]]).double()
            self.space = Directions(site, vectors)

    def read(self, outputs):
        """(tokens, units, size)."""
        count, size = self.space.count, self.space.size
        coordinates = outputs[self.layer].double() @ self.basis[: count * size].T
        return coordinates.float().view(-1, count, size)

    def edit(self, units, value_at):
        """`value_at(position)` gives all units' coordinates, or None where nothing is held."""

        def edit(layer, position, x):
            if layer != self.layer or (values := value_at(position)) is None:
                return x
            coordinates, size = self.basis @ x.double(), self.space.size
            for unit in units:
                coordinates[unit * size : (unit + 1) * size] = values.view(-1, size)[unit]
            return torch.linalg.solve(self.basis, coordinates).float()

        return edit


def over_spaces(test):
    test = pytest.mark.parametrize("model", ["lstm", "gpt2"], indirect=True)(test)
    test = pytest.mark.parametrize("kind", ["slices", "directions"])(test)
    return pytest.mark.parametrize("layer", [0, 1])(test)


@over_spaces
def test_slices_and_directions_are_held_at_a_value_or_at_chosen_positions(model, layer, kind):
    network, plain, prefix = model.network, Plain(model.network, layer, kind), (5, 9)
    row, donor = random_rows(7, 7)
    variants = [[1], [0, 3], [1]]
    values = plain.read(slowly(network, donor)[0]).flatten(1)
    where = torch.tensor([[n in at for n in range(7)] for at in ([2, 3], [0, 5], [1, 4])])
    (everywhere,) = holding([{plain.space: u} for u in variants], {plain.space: values[0]})
    donated = Intervention(plain.space, everywhere.units, values, where=where)
    for intervention, value_at in (
        (everywhere, lambda n, position: values[0]),
        (donated, lambda n, at: values[at] if at >= 0 and where[n, at] else None),
    ):
        scores = network.score([row] * 3, None, prefix, [intervention])[:, 1:]
        for number, units in enumerate(variants):
            edit = plain.edit(units, partial(value_at, number))
            close(scores[number], slowly(network, row, prefix, edit=edit)[1])
        assert (scores - slowly(network, row, prefix)[1]).abs().amax(1).min() > 1e-3


@over_spaces
def test_slices_and_directions_are_swept_at_their_means_and_patched(model, layer, kind):
    network, plain = model.network, Plain(model.network, layer, kind)
    pair = {"good": "The old farmer saw a horse", "bad": "The old farmer left"}
    pair["donor"] = "A young horse"
    (read,) = pairs = PairSet.read([pair], model).pairs
    good, bad = (row.tolist() for row in read.rows)

    def margin(edit):
        first, second = (slowly(network, row, edit=edit)[1].sum() for row in (good, bad))
        return float(first - second)

    mean, start = plain.read(slowly(network, good)[0])[1:].mean(0), len(model.codec.start)
    hold = holding_at_means(model, pairs, [plain.space])
    swept = margins(network, [read.rows], hold([{plain.space: [unit]} for unit in range(3)]))
    expected = [margin(plain.edit([u], lambda at: mean if at >= start else None)) for u in range(3)]
    np.testing.assert_allclose(swept[:, 0], expected, atol=2e-4, rtol=0)

    if kind == "directions" or not network.is_recurrent:  # an LSTM's slice has its cell patched too
        donor = plain.read(slowly(network, ids_of(model, pair["donor"]))[0])[-1]
        last = len(ids_of(model, "The old farmer")) - 1
        rows = patched(network, find_donors(model, pairs, pairs), [{plain.space: [0, 2]}])
        expected = margin(plain.edit([0, 2], lambda at: donor if at == last else None))
        assert rows.patched.iloc[-1] == pytest.approx(expected, abs=2e-4)
        assert abs(expected - rows.margin.iloc[-1]) > 1e-3


@over_spaces
def test_slices_and_directions_have_an_activity_and_a_curve(model, layer, kind):
    network, plain, warmup = model.network, Plain(model.network, layer, kind), [5, 9]
    passages = np.array(random_rows(12, 12))
    activity = measure_activity(network, passages, warmup, [plain.space])
    values = torch.cat([plain.read(slowly(network, row, warmup)[0]) for row in passages.tolist()])
    deviation = (values - values.mean(0)).square().sum(2).mean(0).sqrt()
    close(activity[plain.space].mean.float(), values.mean(0).flatten())
    close(activity[plain.space].deviation.float(), deviation)
    assert activity[plain.space].dead.tolist() == [False] * plain.space.count

    context, shared, *others = map(tuple, random_rows(4, 3, 4, 4, seed=2))
    text = SimpleNamespace(warmup=warmup, activity=lambda *_: activity)
    text.gate_timescales = lambda *_: np.full(plain.space.count, np.nan)
    calibration = calibrate(network, text, [plain.space])
    (curves,) = measure_curves(calibration, [Trial(context, shared, tuple(others))], onset=2)
    true, *rest = (
        plain.read(slowly(network, c + shared, warmup)[0])[2:] for c in (context, *others)
    )
    expected = sum((true - each).norm(dim=2) for each in rest) / 2 / deviation
    close(torch.from_numpy(curves.difference[0]).T, expected)


def test_directions_that_are_not_independent_are_refused():
    with pytest.raises(ValueError, match="independent"):
        Directions(Site(0, "hidden"), torch.tensor([[1.0, 2, 0], [2, 4, 0]]))


def test_it_is_mapped_and_ablated(model, story):
    results = lm_dynamics.analyze(model, story, ablate=[1, 2], **SMALL)
    assert results.units.groupby("layer").size().tolist() == model.network.widths
    assert (results.units.area > 0).all()
    assert set(results.conditions.condition) == {"conjunction", "untrained"}
    named = results.ablation.query("group == 'named' and tokens == 'all'")
    assert named.delta_log_p.abs().item() > 0


def test_a_cell_with_only_a_step_is_trained_saved_and_analysed(train, story, tmp_path):
    overrides = ["probes=none", "optimizer=fast", "trainer.max_steps=150"]
    overrides += ["trainer.validate_every=150", f"data.path={story}"]
    overrides += ["optimizer.learning_rate=0.03", "model.tied=false", "model.dropout=0"]
    run = train(tmp_path / "run", "model.cell=layer_norm_lstm", *overrides)
    model = lm_dynamics.load(run / "checkpoints" / "last.ckpt")
    assert isinstance(model.network.cells[0], LayerNormLSTM)
    results = lm_dynamics.analyze(run / "checkpoints" / "last.ckpt", story, ablate=[0], **SMALL)
    checked = results.summary["model"]
    assert checked["shuffled_perplexity"] > 1.2 * checked["perplexity"]  # it has learned word order
    assert results.summary["state"] == "cell"
    assert results.units.gate_timescale.notna().all()
    assert {"named", "slowest"} <= set(results.ablation.group)
    assert any("connectivity stage was left out" in note for note in results.summary["notes"])
