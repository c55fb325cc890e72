import numpy as np
import pytest
import torch

from lm_dynamics.analyses import ANALYSES, AnalysisSettings
from lm_dynamics.pipeline.choosing import choose_stages
from lm_dynamics.pipeline.stages import run_stages
from tests.conftest import LITTLE_FUNCTION
from tests.pipeline.probes.conftest import (  # noqa: F401
    held_out,
    hold_out,
    make_settings,
    prepare,
    suite,
    toy_tag,
    treebank,
    values,
)
from tests.report.conftest import (  # noqa: F401
    analysed_files,
    awkward_tokens,
    legible,
    made_up,
    mapped,
    needed,
    once,
    prose,
    series,
    training,
    wired_model,
)

SMALL = {
    "trials": 10,
    "random_contexts": 3,
    "normalisation_tokens": 200,
    "resamples": 0,
    "untrained": False,
    "connectivity": False,
    "passages": 4,
    "passage_tokens": 120,
    "matched_groups": 3,
}


@pytest.fixture(scope="session")
def small():
    """Settings that do little, and only what a test turns on."""
    return lambda **settings: AnalysisSettings(**SMALL | settings)


@pytest.fixture(scope="session")
def analyse(toy_documents, small, make_job):
    """The stages on what units do are left out, unless `function` asks for them."""

    def run(model, documents=toy_documents[:2], seed=0, **settings):
        settings = {"function": (), **LITTLE_FUNCTION, **settings}
        job = make_job(model, documents, small(**settings), seed)
        return run_stages(choose_stages(job, ANALYSES), job)

    return run


@pytest.fixture(scope="session")
def lively(make_model):
    """An untrained model with weights large enough for every token and unit to matter."""

    def make(*args, **kwargs):
        model = make_model(*args, **kwargs)
        with torch.no_grad():
            model.network.embedding.weight.mul_(15)
            model.network.decoder.weight.mul_(20)
        return model

    return make


@pytest.fixture(scope="session")
def read_slowly():
    """One token a call through PyTorch's own modules: the mapped states, and the probabilities."""

    @torch.no_grad()
    def read(model, tokens, warmup=(), layer=None, units=(), state=-1):
        network = model.network
        states = [[torch.zeros(1, 1, c.width) for _ in c.state_names] for c in network.cells]
        outputs, probabilities = [[] for _ in states], []
        for time, token in enumerate([*warmup, *tokens], -len(warmup)):
            x = network.embedding.weight[model.vocabulary.tokens.index(token)][None, None]
            for number, cell in enumerate(network.cells):
                silenced = list(units) if number == layer and time >= 0 else []
                parts = states[number]
                parts[0][..., silenced] = 0
                _, new = cell.rnn(x, tuple(parts) if len(parts) == 2 else parts[0])
                parts[:] = new if len(parts) == 2 else [new]
                parts[0][..., silenced] = 0
                x = parts[0].clone()
                outputs[number].append(parts[state][0, 0].numpy().copy())
            probabilities.append(network.decoder(x)[0, 0].double().softmax(0).numpy())
        skip = len(warmup)
        return [np.array(rows[skip:]) for rows in outputs], np.array(probabilities[skip:])

    return read


@pytest.fixture(scope="session")
def plant(lively):
    """A one-layer LSTM with known half-lives, a known dense core and known useless units."""

    def make(half_lives, core=(), useless=()):
        width, core, useless = len(half_lives), list(core), list(useless)
        model = lively(widths=(width,))
        rnn, generator = model.network.cells[0].rnn, torch.Generator().manual_seed(0)
        with torch.no_grad():
            rnn.bias_ih_l0.zero_(), rnn.bias_hh_l0.zero_()
            rnn.weight_ih_l0.normal_(0, 0.4, generator=generator)[: 2 * width] = 0
            rnn.bias_ih_l0[width : 2 * width] = (0.5 ** (1 / torch.tensor(half_lives))).logit()
            rnn.weight_hh_l0.normal_(0, 0.002, generator=generator)
            for source in core:
                rnn.weight_hh_l0[[t for t in core if t != source], source] = 0.2
            rnn.weight_hh_l0[:, useless] = 0
            model.network.decoder.weight[:, useless] = 0
        return model

    return make
