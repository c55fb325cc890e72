"""Saying how far a long piece of work has got, in lines that suit a terminal and a log alike."""

import logging
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import TypeVar

Item = TypeVar("Item")

_SECONDS_BETWEEN = 10


def with_progress(items: Iterable[Item], count: int, work: str) -> Iterator[Item]:
    """`items`, which take about equally long. Work that is soon done says nothing."""
    start = said = monotonic()
    done = 0
    for item in items:  # `enumerate` would keep it, and it may be a whole model
        yield item
        del item
        done += 1  # noqa: SIM113
        if done < count and (now := monotonic()) - said >= _SECONDS_BETWEEN:
            said, left = now, (now - start) * (count - done) / done
            logging.getLogger("lm_dynamics").info(
                "%s: %.0f%% done, about %s left", work, 100 * done / count, _duration(left)
            )


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
