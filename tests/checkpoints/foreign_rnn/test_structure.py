import copy
from argparse import Namespace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.errors import CheckpointError, SettingError
from lm_dynamics.models.recurrent.network import Architecture

V = 23


class Chain(nn.Module):
    """Applies its parts in the order given, and registers them in the opposite one if asked."""

    def __init__(self, backwards=False, **parts):
        super().__init__()
        self.order = list(parts)
        for name in reversed(parts) if backwards else parts:
            self.add_module(name, parts[name])

    def forward(self, x):
        for part in (getattr(self, name) for name in self.order):
            for layer in part if isinstance(part, nn.ModuleList) else [part]:
                x = apply(layer, x)
        return x


def apply(layer, x):
    if x.dtype == torch.long and not isinstance(layer, nn.Embedding):
        x = F.one_hot(x, V).float()
    if isinstance(layer, nn.RNNCellBase | HandMade):
        state, outputs = None, []
        for step in x:
            state = layer(step, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(outputs)
    return layer(x)[0] if isinstance(layer, nn.RNNBase) else layer(x)


class HandMade(nn.Module):
    def __init__(self, inputs, width, order="ifgo", style="linear"):
        super().__init__()
        self.width, self.order, self.style = width, order, style
        rows = len(order) * width
        if style == "linear":
            self.h2h, self.i2h = nn.Linear(width, rows), nn.Linear(inputs, rows)
        elif style == "joined":
            self.gates = nn.Linear(inputs + width, rows)
        else:
            self.U = nn.Parameter(torch.randn(width, rows))
            self.W = nn.Parameter(torch.randn(inputs, rows))
            self.b = nn.Parameter(torch.randn(rows))

    def forward(self, x, state):
        h, c = state or (torch.zeros(self.width), torch.zeros(self.width))
        if len(self.order) == 3:
            a, b = (
                dict(zip(self.order, y.chunk(3), strict=True)) for y in (self.i2h(x), self.h2h(h))
            )
            r, z = (a["r"] + b["r"]).sigmoid(), (a["z"] + b["z"]).sigmoid()
            return (1 - z) * (a["n"] + r * b["n"]).tanh() + z * h, c
        if self.style == "linear":
            summed = self.i2h(x) + self.h2h(h)
        elif self.style == "joined":
            summed = self.gates(torch.cat([x, h]))
        else:
            summed = x @ self.W + h @ self.U + self.b
        gate = dict(zip(self.order, summed.chunk(4), strict=True))
        c = gate["f"].sigmoid() * c + gate["i"].sigmoid() * gate["g"].tanh()
        return gate["o"].sigmoid() * c.tanh(), c


def model_of(*layers, embedding=5, top=6, **after):
    stack = nn.ModuleList(layers or [nn.LSTM(embedding, top, 2)])
    return Chain(a=nn.Embedding(V, embedding), b=stack, **after, c=nn.Linear(top, V))


def tied():
    module = model_of(embedding=6)
    module.c.weight = module.a.weight
    return module


LAYOUTS = {
    "lstm": (model_of, Architecture("lstm", V, 5, (6, 6))),
    "tied": (tied, Architecture("lstm", V, 6, (6, 6), tied=True)),
    "gru": (lambda: model_of(nn.GRU(5, 6, 3)), Architecture("gru", V, 5, (6, 6, 6))),
    "unequal widths": (
        lambda: model_of(nn.LSTM(5, 9), nn.LSTM(9, 7, 2), nn.LSTM(7, 6)),
        Architecture("lstm", V, 5, (9, 7, 7, 6)),
    ),
    "proj_size": (
        lambda: model_of(nn.LSTM(5, 9, 2, proj_size=4), nn.LSTM(4, 8), nn.LSTM(8, 7, proj_size=6)),
        Architecture("lstm", V, 5, (9, 9, 8, 7), proj_sizes=(4, 4, 0, 6)),
    ),
    "twelve cells": (
        lambda: model_of(*(nn.GRUCell(6, 6) for _ in range(12)), embedding=6),
        Architecture("gru", V, 6, (6,) * 12),
    ),
    "one cell twice": (
        lambda: model_of(*[nn.LSTMCell(6, 6)] * 2, embedding=6),
        Architecture("lstm", V, 6, (6, 6)),
    ),
    "defined from the top down": (
        lambda: Chain(
            True, w=nn.Embedding(V, 6), x=nn.GRU(6, 7), y=nn.GRU(7, 7), z=nn.Linear(7, V)
        ),
        Architecture("gru", V, 6, (7, 7)),
    ),
    "decoder first, as wide as the embedding": (
        lambda: Chain(True, x=nn.Embedding(V, 6), y=nn.GRU(6, 6), z=nn.Linear(6, V)),
        Architecture("gru", V, 6, (6,)),
    ),
    "no biases": (
        lambda: Chain(
            True, emb=nn.Embedding(V, 6), r=nn.LSTM(6, 6, bias=False), out=nn.Linear(6, V, False)
        ),
        Architecture("lstm", V, 6, (6,)),
    ),
    "one-hot": (
        lambda: Chain(r=nn.LSTM(V, 6), o=nn.Linear(6, V)),
        Architecture("lstm", V, None, (6,)),
    ),
    "one-hot, as wide as the vocabulary": (
        lambda: Chain(r=nn.LSTM(V, V), o=nn.Linear(V, V)),
        Architecture("lstm", V, None, (V,)),
    ),
}


@pytest.mark.parametrize("whole", [False, True], ids=["state dict", "module"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_structure_decides_the_layout(opened, assert_computes, warnings, layout, whole):
    build, architecture = LAYOUTS[layout]
    module = build()
    model = opened(module if whole else dict(sorted(module.state_dict().items())))
    assert model.network.architecture == architecture
    assert_computes(model, module)
    assert warnings == []


def test_a_projection_loads_and_says_that_it_is_taken_as_linear(opened, assert_computes, warnings):
    module = Chain(a=nn.Embedding(V, 4), b=nn.LSTM(4, 6), p=nn.Linear(6, 4), c=nn.Linear(4, V))
    module.c.weight = module.a.weight
    model = opened(module.state_dict(), decoder="c")
    assert model.network.architecture == Architecture("lstm", V, 4, (6,), True, 4)
    assert warnings == []
    assert_computes(opened(module.state_dict()), module)
    assert "no activation" in warnings[0]


@pytest.mark.parametrize("embedding", [5, 6])
def test_a_model_without_a_decoder_gives_its_states(opened, words, embedding):
    module = Chain(a=nn.Embedding(V, embedding), b=nn.GRU(embedding, 6))
    model = opened(module.state_dict())
    assert not model.network.architecture.decoder
    hidden = torch.from_numpy(model.states(words)[0]["hidden"])
    torch.testing.assert_close(hidden, module(torch.arange(V)))


def test_an_embedding_is_the_decoder_if_a_bias_or_the_user_says_so(opened, assert_computes):
    module, bias = Chain(a=nn.Embedding(V, 6), b=nn.GRU(6, 6)), torch.randn(V)
    weights = module.state_dict()
    assert_computes(opened(weights, decoder="tied"), lambda x: module(x) @ module.a.weight.T)
    with_bias = opened({**weights, "output_bias": bias})
    assert_computes(with_bias, lambda x: module(x) @ module.a.weight.T + bias)


@pytest.mark.parametrize("decoder", ["tied", "encoder.weight"])
def test_a_tied_decoder_keeps_the_bias_beside_its_other_name(opened, assert_computes, decoder):
    module = Chain(encoder=nn.Embedding(V, 6), rnn=nn.LSTM(6, 6), decoder=nn.Linear(6, V))
    untied = copy.deepcopy(module.state_dict())
    module.decoder.weight = module.encoder.weight
    overrides = {"embedding": "encoder.weight", "decoder": decoder}
    assert_computes(opened(module.state_dict(), **overrides), module)
    with pytest.raises(CheckpointError, match=r"leaves out decoder\.weight"):
        opened(untied, **overrides)


def test_ends_that_cannot_be_told_apart_are_said_and_settled(opened, assert_computes, warnings):
    module = Chain(True, a=nn.Embedding(V, 6), b=nn.GRU(6, 6), c=nn.Linear(6, V, bias=False))
    assert_computes(opened(module), module)
    assert_computes(opened(module.state_dict(), embedding="a"), module)
    assert warnings == []
    opened(module.state_dict())
    assert "load.embedding=" in warnings[0]
    with pytest.raises(CheckpointError, match=r"Choose among: c\.weight"):
        opened(module, embedding="nothing")


def test_layers_in_an_open_order_are_said_and_settled(opened, assert_computes, warnings):
    parts = {"a": nn.Embedding(V, 6), "low": nn.GRU(6, 6), "high": nn.GRU(6, 6, 2)}
    module = Chain(True, **parts, c=nn.Linear(6, V))
    assert_computes(opened(module, layers=["low", "high"]), module)
    assert warnings == []
    opened(module)
    assert "load.layers=[high,low]" in warnings[0]


def test_a_plain_rnn_keeps_its_activation_or_says_that_it_guessed(
    opened, assert_computes, warnings
):
    relu, tanh = (model_of(nn.RNN(5, 6, 2, nonlinearity=kind)) for kind in ("relu", "tanh"))
    assert_computes(opened(relu), relu)
    assert_computes(opened(tanh), tanh)
    assert_computes(opened(relu.state_dict(), nonlinearity="relu"), relu)
    assert_computes(opened({"model": relu.state_dict(), "args": Namespace(model="RNN_RELU")}), relu)
    assert warnings == []
    assert_computes(opened(tanh.state_dict()), tanh)
    assert "load.nonlinearity" in warnings[0]


@pytest.mark.parametrize(
    ("style", "order"),
    [
        ("linear", "ifog"),
        ("linear", "gofi"),
        ("linear", "zrn"),
        ("bare", "fiog"),
        ("joined", "igfo"),
    ],
)
def test_a_home_made_cell_loads_with_its_gate_order(
    opened, assert_computes, warnings, style, order
):
    module = model_of(HandMade(5, 6, order, style), HandMade(6, 6, order, style))
    assert_computes(opened(module.state_dict(), gate_order=order, state_first=False), module)
    assert_computes(opened(module, gate_order=order, state_first=False), module)
    assert warnings == []


def test_a_stacked_gru_may_have_its_update_gate_the_other_way_round(opened, assert_computes):
    module = model_of(HandMade(5, 6, "zrn"))
    weights = copy.deepcopy(module.state_dict())
    for name in [name for name in weights if "2h" in name]:
        weights[name][:6] *= -1
    assert_computes(opened(weights, gate_order="zrn", update_keeps=False), module)


def renamed(module, **names):
    """The state dict under other names, in alphabetical order as safetensors keeps it."""
    weights = {
        ".".join(names.get(part, part) for part in name.split(".")): weight
        for name, weight in module.state_dict().items()
    }
    return dict(sorted(weights.items()))


@pytest.mark.parametrize(
    ("i2h", "h2h"),
    [("input_to_hidden", "hidden_to_hidden"), ("Wx", "Wh"), ("input", "memory"), ("W", "U")],
)
def test_names_tell_a_square_cells_input_from_its_state(
    opened, assert_computes, warnings, i2h, h2h
):
    module = model_of(HandMade(6, 6), embedding=6)
    assert_computes(opened(renamed(module, i2h=i2h, h2h=h2h), gate_order="ifgo"), module)
    assert warnings == []


def test_a_cell_with_its_state_first_is_said_and_settled(opened, assert_computes, warnings):
    paired, joined = model_of(HandMade(6, 6), embedding=6), model_of(HandMade(5, 6, style="joined"))
    swapped = joined.state_dict()
    gates = swapped["b.0.gates.weight"]
    swapped["b.0.gates.weight"] = torch.cat([gates[:, 5:], gates[:, :5]], dim=1)
    for module, weights in ((paired, renamed(paired, h2h="p", i2h="q")), (joined, swapped)):
        assert_computes(opened(weights, gate_order="ifgo", state_first=True), module)
        assert warnings == []
        opened(weights, gate_order="ifgo")
        assert "load.state_first" in warnings.pop()


@pytest.mark.parametrize(
    ("style", "ends"), [("linear", {}), ("joined", {"a": "encoder", "c": "decoder"})]
)
def test_ends_as_wide_as_the_vocabulary_are_no_cell(opened, assert_computes, style, ends):
    module = model_of(HandMade(V, V, style=style), embedding=V, top=V)
    assert_computes(opened(renamed(module, **ends)), module)
    assert_computes(opened(module), module)


def test_a_cell_with_pytorchs_names_and_one_bias_is_home_made(opened, assert_computes, warnings):
    module = model_of(nn.LSTMCell(5, 6))
    weights = module.state_dict()
    weights["b.0.bias"] = weights.pop("b.0.bias_ih") + weights.pop("b.0.bias_hh")
    assert_computes(opened(weights), module)
    assert "load.gate_order" in warnings[0]


def test_a_square_projection_is_told_from_the_decoder_by_its_name(opened, assert_computes):
    module = Chain(emb=nn.Embedding(V, V), r=nn.GRU(V, V), proj=nn.Linear(V, V), fc=nn.Linear(V, V))
    assert_computes(opened(renamed(module)), module)


def test_a_home_made_cell_without_a_gate_order_says_what_was_assumed(
    opened, assert_computes, warnings
):
    module = model_of(HandMade(5, 6))
    assert_computes(opened(module.state_dict()), module)
    assert "load.gate_order=ifgo" in warnings[0]
    with pytest.raises(SettingError, match="4 row blocks"):
        opened(module, gate_order="rzn")


def prefixed(prefix, module):
    return {prefix + name: weight for name, weight in module.state_dict().items()}


def stepped_adam(module):
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.arange(V)).sum().backward()
    optimizer.step()
    return optimizer


WRAPPINGS = {
    "any key": lambda m: {"run": {"net": m.state_dict(), "epoch": 3}},
    "DataParallel": partial(prefixed, "module."),
    "compiled inside DDP": partial(prefixed, "module._orig_mod."),
    "whole DataParallel": nn.DataParallel,
    "optimiser state": lambda m: {"optimizer": stepped_adam(m).state_dict(), "m": m.state_dict()},
    "list with a weighted loss": lambda m: [m, nn.NLLLoss(torch.ones(V)), stepped_adam(m)],
    "loss inside": lambda m: {**m.state_dict(), "criterion.weight": torch.ones(V)},
    "persistent metric and loss": lambda m: {
        **m.state_dict(),
        "train_mean.mean_value": torch.tensor(3.0),
        "train_mean.weight": torch.tensor(2.0),
        "ce.weight": torch.ones(V),
    },
    "compiled whole": partial(torch.compile, backend="eager"),
    "carried state and logs": lambda m: {
        "model": m.state_dict(),
        "hidden": torch.zeros(V, 6),
        "history": {"train": torch.ones(9)},
        "rng": torch.get_rng_state(),
    },
    "average beside": lambda m: {"model_ema": model_of().state_dict(), "model": m.state_dict()},
    "average inside": lambda m: {
        **prefixed("ema.module.", model_of()),
        "ema.n_averaged": torch.tensor(3),
        **prefixed("net.", m),
    },
    "shadow weights": lambda m: {"m": m.state_dict(), "e": {"shadow": list(m.parameters())}},
    "the same model twice": lambda m: {"model": copy.deepcopy(m), "weights": m.state_dict()},
    "a second name": lambda m: nn.ModuleDict({"whole": m, "layers": m.b, "table": m.a}),
    "Lightning": lambda m: {
        "pytorch-lightning_version": "1.9.0",
        "hyper_parameters": {"backbone": model_of()},
        "state_dict": prefixed("lm.", m),
    },
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_bookkeeping_around_a_model_changes_nothing(opened, assert_computes, warnings, wrapping):
    module = model_of()
    assert_computes(opened(WRAPPINGS[wrapping](module)), module)
    assert warnings == []


def test_two_models_in_one_file_need_a_choice(opened, assert_computes):
    student, teacher = model_of(), model_of()
    content = {"student": student.state_dict(), "teacher": teacher.state_dict()}
    with pytest.raises(CheckpointError, match="2 different models: student, teacher"):
        opened(content)
    assert_computes(opened(content, weights="teacher"), teacher)
    assert_computes(opened({"m": student, "ema": teacher}, weights="ema"), teacher)
    with pytest.raises(CheckpointError, match="Its weights are under: student, teacher"):
        opened(content, weights="pupil")


def transformer():
    layer = nn.TransformerEncoderLayer(6, 2, 24, batch_first=True)
    return model_of(nn.TransformerEncoder(layer, 2), embedding=6)


def with_nan():
    module = model_of()
    module.b[0].weight_hh_l1.data[2, 3] = torch.nan
    return module


REFUSED = {
    r"leaves out apply_norm\.weight": lambda: model_of(apply_norm=nn.LayerNorm(6, bias=False)),
    r"leaves out look\.in_proj_weight": lambda: model_of(look=nn.MultiheadAttention(6, 2)),
    r"leaves out .*running_mean": lambda: model_of(n=nn.BatchNorm1d(6, affine=False)),
    "bidirectional": lambda: model_of(nn.LSTM(5, 3, bidirectional=True)),
    "is a transformer": transformer,
    "mixes kinds": lambda: model_of(nn.LSTM(5, 6), nn.GRU(6, 6)),
    "do not form one stack": lambda: model_of(nn.LSTM(5, 7), nn.LSTM(12, 6)),
    "no recurrent layer": lambda: model_of(nn.Conv1d(5, 6, 3)),
    r"NaN or infinite weights in b\.0\.weight_hh_l1": with_nan,
}


@pytest.mark.parametrize("whole", [False, True], ids=["state dict", "module"])
@pytest.mark.parametrize("cause", REFUSED)
def test_another_kind_of_model_is_refused_by_its_cause(opened, cause, whole):
    module = REFUSED[cause]()
    with pytest.raises(CheckpointError, match=cause):
        opened(module if whole else module.state_dict())


def test_a_whole_module_shows_what_weights_cannot(opened, assert_computes):
    with pytest.raises(CheckpointError, match="leaves out squash"):
        opened(model_of(squash=nn.Tanh()))
    with pytest.raises(CheckpointError, match="max_norm"):
        opened(Chain(a=nn.Embedding(V, 5, max_norm=1.0), b=nn.GRU(5, 6)))
    harmless = Chain(m=model_of(drop=nn.Dropout()), softmax=nn.LogSoftmax(-1)).eval()
    harmless.order = []
    assert_computes(opened(harmless), harmless.m)


def test_a_norm_saved_as_a_state_dict_of_its_own_is_refused(opened):
    parts = model_of(norm=nn.LayerNorm(6)).named_children()
    with pytest.raises(CheckpointError, match=r"norm\.weight, norm\.bias"):
        opened({name: part.state_dict() for name, part in parts})


def test_the_user_may_leave_out_what_takes_no_part(opened, assert_computes):
    module = model_of()
    weights = {**module.state_dict(), **prefixed("tagger.", nn.Linear(6, 3))}
    with pytest.raises(CheckpointError, match=r"load\.ignore=\[tagger\.weight,tagger\.bias\]"):
        opened(weights)
    assert_computes(opened(weights, ignore=["tagger"]), module)
    assert_computes(opened(weights, ignore=["tag*"]), module)
    assert not opened(module, decoder="none").network.architecture.decoder


def test_a_misspelt_override_is_refused(saved):
    with pytest.raises(SettingError, match=r"load\.gate_order"):
        load(saved(model_of()), gates_order="ifgo")
