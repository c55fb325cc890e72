from dataclasses import replace

import numpy as np
import pytest
import torch

import lm_dynamics
from lm_dynamics.analyses import AnalysisSettings
from lm_dynamics.models.units import Directions, Site, UnitSpace
from lm_dynamics.pipeline import swaps as swapping
from lm_dynamics.pipeline.swaps import draw_swaps, measure_windows

SHORT = {"window_passages": 20, "window_before": 9, "window_after": 6}


@pytest.fixture
def text_for(make_job, toy_documents):
    def text(model, **settings):
        return make_job(model, toy_documents[:2], AnalysisSettings(**settings)).material.text

    return text


def with_ids(text, ids):
    return replace(text, encoded=replace(text.encoded, ids=ids))


def test_passages_are_running_text_and_each_has_a_partner_far_away(make_model, text_for):
    swaps = draw_swaps(with_ids(text_for(make_model()), np.arange(20_000)), None)
    passages = np.hstack([swaps.contexts, swaps.endings[:, 0]])
    assert passages.shape == (256, 97)
    assert (np.diff(passages) == 1).all()
    assert len(np.unique(swaps.endings[:, 0])) == 256 * 33
    assert (passages[1::2, 0] - passages[::2, 0] > 9000).all()
    assert ((swaps.endings[:, 0] != swaps.endings[:, 1]) == (np.arange(33) == 0)).all()


def test_the_new_token_is_another_one_as_often_as_the_text_has_it(make_model, text_for):
    ids = np.random.default_rng(0).choice([2, 3, 7], 60_000, p=[0.2, 0.5, 0.3])
    text = with_ids(text_for(make_model(), **SHORT | {"window_passages": 8000}), ids)
    old, new = draw_swaps(text, None).endings[:, :, 0].T
    assert (old != new).all()
    assert (new[old == 3] == 2).mean() == pytest.approx(0.4, abs=0.03)
    assert set(new) == {2, 3, 7}


@pytest.mark.parametrize(
    ("context", "lengths"), [(97, (64, 32)), (80, (47, 32)), (32, (15, 16)), (12, (5, 6))]
)
def test_passages_fit_a_short_context(context, lengths, make_model, text_for):
    text = text_for(make_model())
    swaps = draw_swaps(text, context + len(text.start))
    assert (swaps.contexts.shape[1], swaps.endings.shape[2] - 1) == lengths


def test_too_little_text_or_context_gives_no_swaps(make_model, text_for):
    text = text_for(make_model())
    assert draw_swaps(text, 8) is None
    assert draw_swaps(with_ids(text, np.arange(100)), None) is None
    assert draw_swaps(with_ids(text, np.ones(5000, int)), None) is None


def plainly(swaps, read):
    """One forward pass for each reading of each passage. `read` gives (tokens, units, size)."""
    values = np.array(
        [
            [read([*swaps.prefix, *context, *ending])[-len(ending) :] for ending in endings]
            for context, endings in zip(swaps.contexts, swaps.endings, strict=True)
        ]
    )
    changes = np.linalg.norm(values[:, 1] - values[:, 0], axis=-1).mean(0)
    return (changes / np.linalg.norm(values[::2, 0] - values[1::2, 0], axis=-1).mean((0, 1))).T


@torch.no_grad()
def test_an_lstms_windows_are_those_of_plain_passes_for_any_units(
    make_model, text_for, monkeypatch
):
    monkeypatch.setattr(swapping, "_CPU_VALUES", 1)  # several batches, the last one short
    model, site = make_model(), Site(1, "hidden")
    network, swaps = model.network, draw_swaps(text_for(model, **SHORT), None)
    vectors = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))

    def top(ids):
        x = network.embedding(torch.tensor(ids))
        for cell in network.cells:
            x = cell.rnn(x)[0]
        return x

    expected = {
        network.space(site): lambda ids: top(ids)[..., None],
        UnitSpace(site, 2, 4): lambda ids: top(ids).view(-1, 2, 4),
        Directions(site, vectors): lambda ids: (top(ids) @ vectors.T)[..., None],
    }
    for space, windows in measure_windows(network, swaps, list(expected)).items():
        np.testing.assert_allclose(windows.curves, plainly(swaps, expected[space]), atol=1e-4)


@torch.no_grad()
def test_a_transformers_windows_are_those_of_plain_passes(make_hf, text_for):
    module, tokenizer = make_hf()
    model = lm_dynamics.load(module, tokenizer)
    swaps, space = draw_swaps(text_for(model, **SHORT), 256), model.network.space(Site(0, "block"))

    def first_block(ids):
        return module(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0, ..., None]

    windows = measure_windows(model.network, swaps, [space])[space]
    np.testing.assert_allclose(windows.curves, plainly(swaps, first_block), atol=1e-5)
