from functools import cache

import pytest

from tests.study.conftest import analysed, judged  # noqa: F401


@pytest.fixture(scope="session")
def claim_rows(judged, analysed):  # noqa: F811
    """By part, the rows of one claim for three made-up seeds that are like the paper's model."""

    @cache
    def judge(claim, **changes):
        return judged([analysed(seed, **changes) for seed in range(3)], claim=claim)

    return judge


@pytest.fixture(scope="session")
def learned(mapped):
    """`mapped`, as if its model made use of the order of tokens."""
    return mapped | {"summary.json": mapped["summary.json"] | {"order_gain": 1.0}}
