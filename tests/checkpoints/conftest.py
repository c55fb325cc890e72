import numpy as np
import pytest
import torch

from lm_dynamics.checkpoints.loading import load
from lm_dynamics.core.errors import collected_warnings

WORDS = ["<unk>", "<eos>", "The", *(f"word{i}" for i in range(20))]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def warnings():
    with collected_warnings() as messages:
        yield messages


@pytest.fixture
def words():
    """A vocabulary of 23 words."""
    return list(WORDS)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="model.pt", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture
def opened(saved):
    """Save something with torch.save, and load it with `words`."""
    return lambda content, **overrides: load(saved(content), WORDS, **overrides)


@pytest.fixture
def assert_computes():
    """The model gives the log-probabilities of `forward`: ids (time,) -> logits (time, tokens)."""

    def check(model, forward):
        ids = torch.tensor([5, 1, 9, 9, 3, 0, 7, 4, 8, 2, 6])
        with torch.no_grad():
            expected = forward(ids[:-1]).double().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        scores = model.log_probabilities(model.vocabulary.decode(ids.numpy()))
        np.testing.assert_allclose(scores, expected.numpy(), atol=2e-5, equal_nan=False)

    return check
