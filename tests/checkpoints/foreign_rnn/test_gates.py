"""Hand-written cells with a matrix for each gate, against their own forward passes."""

from itertools import product

import pytest
import torch
from torch import nn

from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.errors import CheckpointError, SettingError

V, H = 23, 6
WORDS = "input_gate forget_gate candidate output_gate"


class ByGate(nn.Module):
    """`x` and `h` are templates of its matrices' names. Without `h`, one matrix reads both."""

    def __init__(self, inputs, gates, x, h=None, biases=(), form="linear", **choices):
        super().__init__()
        self.gates, self.x, self.h, self.biases, self.form = gates.split(), x, h, biases, form
        self.choices = choices
        for gate in reversed(self.gates):
            for name, size in [(x, inputs), (h, H)] if h else [(x, inputs + H)]:
                shape = (size, H) if form == "x @ W" else (H, size)
                bare = nn.Parameter(torch.randn(shape))
                setattr(self, name.format(gate), nn.Linear(size, H) if form == "linear" else bare)
            for name in biases:
                setattr(self, name.format(gate), nn.Parameter(torch.randn(H)))

    def times(self, name, gate, vector, biases):
        weight = getattr(self, name.format(gate))
        bias = sum(getattr(self, name.format(gate)) for name in biases)
        if self.form == "linear":
            return weight(vector) + bias
        return vector @ (weight if self.form == "x @ W" else weight.T) + bias

    def summed(self, gate, x, h, scale=1):
        if self.h is None:
            both = torch.cat([h, x] if self.choices["state_first"] else [x, h], -1)
            return self.times(self.x, gate, both, self.biases)
        from_state = self.times(self.h, gate, h, self.biases[1:])
        return self.times(self.x, gate, x, self.biases[:1]) + scale * from_state

    def forward(self, xs):
        h = c = xs.new_zeros(*xs.shape[1:-1], H)
        outputs = []
        for x in xs:
            if len(self.gates) == 4:
                i, f, g, o = (self.summed(gate, x, h) for gate in self.gates)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
            else:
                r, z = (self.summed(gate, x, h).sigmoid() for gate in self.gates[:2])
                read = (h, r) if self.choices.get("reset_after") else (r * h,)
                n = self.summed(self.gates[2], x, *read).tanh()
                h = z * h + (1 - z) * n if self.choices["update_keeps"] else (1 - z) * h + z * n
            outputs.append(h)
        return torch.stack(outputs)


def model_of(inputs, *args, **options):
    cells = nn.Sequential(*(ByGate(size, *args, **options) for size in (inputs, H)))
    return nn.Sequential(nn.Embedding(V, inputs), cells, nn.Linear(H, V))


# The gates, the names, and what a file leaves open.
FORMS = [
    (("i f g o", "x2{}", "h2{}"), {}),
    (("i f c o", "W_x{}", "W_h{}", ["b_{}"], "x @ W"), {"transposed": True}),
    (("i f g o", "W_i{}", "W_h{}", ["b_i{}", "b_h{}"], "W @ x"), {"transposed": False}),
    (("i f c o", "U_{}", "W_{}", ["b_{}"], "x @ W"), {"transposed": True, "state_first": False}),
    (("in forget cell out", "{}gate_x", "{}gate_h"), {}),
    ((WORDS, "{}"), {"state_first": True}),
    (("i f c o", "W{}", None, ["b{}"], "x @ W"), {"state_first": False}),
    (("reset update candidate", "{}_gate"), {"state_first": True, "update_keeps": False}),
    (
        ("r z n", "weight_i{}", "weight_h{}", ["bias_i{}", "bias_h{}"], "W @ x"),
        {"transposed": False, "reset_after": True, "update_keeps": True},
    ),
    *(
        (("r z h", "W_x{}", "W_h{}"), {"reset_after": after, "update_keeps": keeps})
        for after, keeps in product([False, True], repeat=2)
    ),
]


@pytest.mark.parametrize("inputs", [5, H])
@pytest.mark.parametrize(("form", "choices"), FORMS)
def test_a_cell_with_a_matrix_for_each_gate_computes_what_its_code_does(
    opened, assert_computes, words, warnings, form, choices, inputs
):
    module = model_of(inputs, *form, **choices)
    assert_computes(load(module, words), module)
    assert_computes(opened(module.state_dict(), gate_activation="sigmoid", **choices), module)
    assert warnings == []
    for key in choices:
        with pytest.raises(CheckpointError, match=rf"these:\n  load\.{key}: true if[^\n]*$"):
            opened(module.state_dict(), **{k: v for k, v in choices.items() if k != key})


def test_a_file_does_not_show_the_equations_and_that_is_said(opened, warnings):
    weights = model_of(5, "i f g o", "x2{}", "h2{}").state_dict()
    opened(weights)
    assert "usual LSTM equations" in warnings[0]
    with pytest.raises(SettingError, match="named for their gates"):
        opened(weights, gate_order="ifog")


def test_a_model_of_bare_matrices_alone_is_read(opened, assert_computes):
    cell = ByGate(V, "i f c o", "W_x{}", "W_h{}", ["b_{}"], "x @ W")
    decoder, bias = torch.randn(H, V), torch.randn(V)
    model = opened({**cell.state_dict(prefix="rnn."), "W_hq": decoder, "b_q": bias})
    assert_computes(model, lambda ids: cell(torch.eye(V)[ids]) @ decoder + bias)


def test_a_second_name_for_a_cell_is_not_a_second_layer(opened, assert_computes):
    cell = ByGate(H, "i f g o", "x2{}", "h2{}")
    module = nn.Sequential(nn.Embedding(V, H), cell, nn.Linear(H, V))
    assert_computes(opened(module.state_dict() | cell.state_dict(prefix="again.")), module)


@pytest.mark.parametrize(
    "extra", [["w_ci", "w_cf", "w_co"], [f"norm_{gate}.weight" for gate in "ifgo"]]
)
def test_peepholes_and_norms_are_refused_by_name(opened, extra):
    weights = model_of(5, "i f g o", "x2{}", "h2{}").state_dict()
    with pytest.raises(CheckpointError, match=f"leaves out 1.0.{extra[0]}"):
        opened(weights | {f"1.0.{name}": torch.randn(H) for name in extra})


def test_a_live_cell_that_fits_no_form_is_refused(words):
    module = model_of(5, WORDS, "{}", state_first=True)
    odd = type("Odd", (nn.Sequential,), {"forward": lambda m, ids: m[2](m[1](2 * m[0](ids)))})
    with pytest.raises(CheckpointError, match="did not give the output of any plain LSTM"):
        load(odd(*module), words)
