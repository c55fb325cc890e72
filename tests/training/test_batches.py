import numpy as np
import pytest

from lm_dynamics.core.errors import DataError
from lm_dynamics.training.batches import Shuffled, ShuffledWindows, Streams


def test_each_row_goes_on_where_it_stopped_and_no_two_read_the_same_text():
    streams = Streams(np.arange(1000), batch_size=3, sequence_length=7, batches=2)
    epoch = range(streams.steps_per_epoch)
    rows = np.hstack([np.vstack([streams.window(s, rank)[1:] for s in epoch]) for rank in (0, 1)])
    assert (np.diff(rows, axis=0) == 1).all()
    assert len(np.unique(rows)) == rows.size > 1000 - streams.tokens_per_step
    assert np.array_equal(streams.window(len(epoch), 1), streams.window(0, 1))


def test_text_too_short_for_one_step_is_refused():
    with pytest.raises(DataError, match=r"lower trainer\.batch_size"):
        Streams(np.arange(700), batch_size=20, sequence_length=35)


@pytest.mark.parametrize("offsets", [[0, 100], [0, 7, 7, 30, 31, 64, 100]])
def test_a_shuffled_text_has_each_token_once_and_its_documents_whole(offsets):
    orders = set()
    for seed in range(6):
        read = Shuffled.of(np.arange(100), np.array(offsets), seed)[np.arange(100)]
        assert sorted(read) == list(range(100))
        after_a_jump = read[read != np.roll(read, 1) + 1]
        assert set(after_a_jump) <= set(offsets)
        orders.add(tuple(read))
    assert len(orders) == 6


def test_windows_cover_the_text_once_an_epoch_in_an_order_of_seed_and_step():
    def epoch(number, seed=0, batches=2):
        windows = ShuffledWindows(np.arange(1000), 6 // batches, 7, batches, seed=seed)
        steps = range(number * windows.steps_per_epoch, (number + 1) * windows.steps_per_epoch)
        return np.hstack([windows.window(step, n) for step in steps for n in range(batches)])

    first = epoch(0)
    assert (np.diff(first, axis=0) % 1000 == 1).all()
    assert len(np.unique(first[1:])) == first[1:].size > 1000 - 42
    assert np.array_equal(first, epoch(0, batches=1))
    assert not np.array_equal(first, epoch(1)) and not np.array_equal(first, epoch(0, seed=1))
