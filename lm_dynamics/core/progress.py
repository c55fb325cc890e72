"""Saying how far a long piece of work has got: a bar in a terminal, and otherwise lines of log."""

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

log = logging.getLogger("lm_dynamics")
_SECONDS_BETWEEN = 10


class _ToLog:
    def write(self, text: str) -> None:
        if line := text.strip():
            log.info("%s", line)


def progress_bar(count: int, work: str, **options: Any) -> Any:
    if not sys.stderr.isatty():
        options |= {"file": _ToLog(), "ncols": 0, "mininterval": 3 * _SECONDS_BETWEEN}
        options["position"] = 0  # or nested work would write codes that move the cursor
    return tqdm(total=count, desc=work, miniters=1, **options)


def with_progress(items: Iterable[Item], count: int, work: str) -> Iterator[Item]:
    """`items`, which take about equally long. Work that is soon done says nothing."""
    quiet = not log.isEnabledFor(logging.INFO)
    with progress_bar(count, work, delay=_SECONDS_BETWEEN, leave=False, disable=quiet) as bar:
        for item in items:  # tqdm's own loop would keep it, and it may be a whole model
            yield item
            del item
            bar.update()
