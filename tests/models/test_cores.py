"""Work that is shared among cores gives what one core gives, and ends cleanly."""

import threading
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import lm_dynamics
from lm_dynamics.core.errors import collected_warnings, warn
from lm_dynamics.models import arithmetic
from lm_dynamics.models.cores import (
    cores,
    drawing_weights,
    side_by_side,
    stop_if_unwanted,
    threads_for,
    workers,
)
from lm_dynamics.models.recurrent.cells import CELLS
from lm_dynamics.models.trainable import exact_loss
from lm_dynamics.models.trees import batches_of
from lm_dynamics.models.units import Site, holding
from tests.conftest import LITTLE_FUNCTION
from tests.training.test_bodies import body


@pytest.fixture
def set_cores(monkeypatch):
    """Sets the number of cores, and has even the smallest work shared among them."""
    monkeypatch.setattr("lm_dynamics.models.trees._FEWEST_TOKENS", 1)
    monkeypatch.setattr("lm_dynamics.models.trainable._SHARED_PRODUCTS", 1)
    monkeypatch.setattr("lm_dynamics.analyses.concentration.probe._PIECE_TOKENS", 500)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_pieces_run_at_once_on_a_thread_each_and_come_back_in_order(set_cores):
    set_cores(2)
    both = threading.Barrier(2, timeout=20)

    def work(n):
        both.wait()
        warn(f"piece {n}")
        inner = side_by_side(lambda k: n * k, range(3))
        return inner, torch.get_num_threads(), torch.is_grad_enabled(), workers()

    with torch.no_grad(), collected_warnings() as messages:
        results = side_by_side(work, range(4))
    assert results == [([0, n, 2 * n], 1, False, 1) for n in range(4)]
    assert sorted(messages) == [f"piece {n}" for n in range(4)]
    later = []
    (thread := threading.Thread(target=lambda: later.append(torch.get_num_threads()))).start()
    thread.join()
    assert (torch.get_num_threads(), later) == (2, [2])


def test_a_failure_stops_the_other_pieces_before_it_is_raised(set_cores):
    set_cores(2)
    both, ended = threading.Barrier(2, timeout=20), []

    def work(n):
        if n < 2:
            both.wait()
        if n == 0:
            raise KeyError("the first")
        try:
            for _ in range(2000):
                stop_if_unwanted()
                time.sleep(0.01)
            ended.append("whole")
        finally:
            ended.append(n)

    with pytest.raises(KeyError, match="the first"):
        side_by_side(work, range(9))
    assert 1 in ended and "whole" not in ended and len(ended) <= 2


def test_threads_follow_the_size_of_the_work_and_are_put_back(set_cores):
    set_cores(3)
    for products, threads in (1e6, 1), (1.2e9, 2), (1e12, 3):
        with threads_for(products):
            assert (torch.get_num_threads(), cores(), workers()) == (threads, 3, 3)
        assert torch.get_num_threads() == 3


def test_weights_drawn_side_by_side_follow_from_their_seeds(set_cores):
    def drawn(seed):
        with drawing_weights(seed):
            return [(time.sleep(0.001), nn.Linear(2, 2).weight.tolist())[1] for _ in range(5)]

    alone = list(map(drawn, range(6)))
    set_cores(2)
    assert side_by_side(drawn, range(6)) == alone


@pytest.mark.parametrize("count", [1, 2, 4])
def test_batches_hold_every_row_once_with_the_longest_first(count):
    rng = np.random.default_rng(0)
    distinct = [rng.integers(9, size=n) for n in rng.integers(1, 300, size=200)]
    rows = [distinct[n] for n in rng.integers(200, size=3000)]
    batches = batches_of(rows, count)
    assert sorted(n for batch in batches for n in batch) == list(range(3000))
    for lengths in ([len(rows[n]) for n in batch] for batch in batches):
        assert lengths == sorted(lengths, reverse=True)
        assert len(lengths) <= 1024 and lengths[-1] + 4 >= 0.75 * lengths[0]


@pytest.mark.parametrize("kind", ["lstm", "llama", "mamba2"])
def test_held_units_stay_with_their_rows_when_workers_share_a_network(set_cores, make_model, kind):
    network = make_model().network if kind == "lstm" else body(kind, context=16)
    name, rng = "hidden" if kind == "lstm" else "head", np.random.default_rng(0)
    rows = [*rng.integers(2, 9, size=(6, 12))] * 6
    held = holding([{network.space(Site(n % 2, name)): [n // 2 % 2]} for n in range(len(rows))])
    alone = network.train().score(rows, prefix=[3], interventions=held)
    set_cores(3)
    assert len(batches_of(rows, workers())) == 3
    for _ in range(5):
        shared = network.score(rows, prefix=[3], interventions=held)
        torch.testing.assert_close(shared, alone, equal_nan=True)
    assert network.training
    torch.testing.assert_close(
        network.score(rows[:1]), network.copy().score(rows[:1]), equal_nan=True
    )


def test_a_loss_that_workers_share_has_the_plain_gradients(set_cores):
    torch.manual_seed(0)
    x, decoder = torch.randn(45, 6, requires_grad=True), nn.Linear(6, 11)
    targets, weights = torch.randint(11, (45,)), [x, *decoder.parameters()]
    plain = nn.functional.cross_entropy(decoder(x), targets)
    set_cores(2)
    with threads_for(0):
        loss = exact_loss(x, decoder, targets)
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, weights) for each in (loss, plain)))


def test_large_products_on_one_thread_equal_pytorchs(monkeypatch):
    monkeypatch.setattr(arithmetic, "_CAPABILITY", "AVX2")
    monkeypatch.setattr(arithmetic, "is_on_one_thread", lambda: True)
    torch.manual_seed(0)
    x, layer = torch.randn(3, 40, 256), nn.Linear(256, 7)
    with torch.no_grad():
        expected = layer(x)
        monkeypatch.setattr(arithmetic, "F", None)
        torch.testing.assert_close(arithmetic.linear(x, layer.weight, layer.bias), expected)


@pytest.mark.usefixtures("no_report")
def test_a_run_and_its_analysis_are_alike_on_any_number_of_cores(set_cores, toy_text, tmp_path):
    def tables(count):
        set_cores(count)
        run = lm_dynamics.train(
            tmp_path / str(count),
            data={"path": toy_text},
            model={"hidden_size": 8},
            trainer={"max_steps": 2},
            probes={"steps": [2], "tagger_steps": 3, "tagger_width": 8, "words": 1000},
        )
        few = {"trials": 10, "random_contexts": 3, "resamples": 0, "normalisation_tokens": 2000}
        few |= {"ablate": [1], "passages": 8, "passage_tokens": 50, "matched_groups": 0}
        best = tmp_path / "1" / "checkpoints" / "best.ckpt"
        found = lm_dynamics.analyze(best, **few, **LITTLE_FUNCTION)
        assert torch.get_num_threads() == count
        means = [found.units[["area", "gate_timescale"]], found.windows[["near", "far"]]]
        return run.metrics, *means, found.context, found.unit_features.score, found.ablation.delta_p

    for alone, shared in zip(tables(1), tables(3), strict=True):
        pd.testing.assert_frame_equal(*map(pd.DataFrame, (shared, alone)), rtol=1e-3, atol=1e-4)


def test_a_users_cell_that_keeps_values_on_itself_is_not_shared(set_cores, make_model, monkeypatch):
    class Keeping(lm_dynamics.Cell):
        def __init__(self, input_size, width):
            super().__init__(input_size, width)
            self.mix = nn.Linear(input_size + width, width)

        def step(self, x, state):
            self.new = self.mix(torch.cat([x, state[0]], -1))
            time.sleep(0.001)
            return (self.new.tanh(),), {}

    Keeping.kind = "keeping"
    monkeypatch.setitem(CELLS, "keeping", Keeping)
    network, rows = make_model("keeping").network, np.random.default_rng(0).integers(9, size=(8, 9))
    alone = network.score(rows)
    set_cores(2)
    torch.testing.assert_close(network.score(rows), alone, equal_nan=True)


def test_a_users_hooks_see_every_row_and_may_hand_values_on(set_cores):
    network, rows = body("llama"), np.random.default_rng(0).integers(9, size=(8, 9))
    first, last = network.model.model.layers
    kept = []

    def keep(store, module, args, output):
        store.append(output)
        time.sleep(0.01)

    first.register_forward_hook(partial(keep, kept))
    last.register_forward_hook(lambda *call: call[-1] + kept[-1])
    alone = network.score(rows)
    set_cores(2)
    torch.testing.assert_close(network.score(rows), alone, equal_nan=True)


def test_pieces_that_filter_warnings_at_once_leave_no_filter_behind(set_cores):
    set_cores(2)
    steps, before = [threading.Event() for _ in range(3)], list(warnings.filters)

    def work(n):  # the first to enter is also the first to leave
        assert not n or steps[0].wait(20)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            steps[n].set()
            assert steps[n + 1].wait(20)
        steps[2].set()

    side_by_side(work, range(2))
    assert warnings.filters == before


def test_whether_a_cache_is_used_does_not_depend_on_which_rows_come_first(monkeypatch):
    def judged(seed):
        network, rng, rows = body("llama", context=32), np.random.default_rng(seed), []
        monkeypatch.setattr(network._passes, "ends_as", lambda _, row: rows.append(list(row)))
        network.score(rng.integers(9, size=(8, 4)), prefix=[3] * 9)
        contexts, endings = rng.integers(9, size=(2, 4, 5))
        list(network.continuations([contexts[0]] * 4, endings, network.outputs, 0))
        return rows

    assert len(rows := judged(0)) == 2 and rows == judged(1)


@pytest.mark.parametrize("kind", ["lstm", "gpt2"])
@pytest.mark.parametrize("prefix", [[], [3]])
def test_rows_too_short_to_score_are_left_empty(set_cores, make_model, kind, prefix):
    network = make_model().network if kind == "lstm" else body(kind)
    long = [2, 3, 4, 5] * 2
    set_cores(2)
    for short in [], [4]:
        scores = network.score([short, long], prefix=prefix)
        assert scores[0].isnan().all()
        torch.testing.assert_close(scores[1:], network.score([long], prefix=prefix), equal_nan=True)
