"""Finding a vocabulary in data: a checkpoint, a pickle, JSON or a module's attributes."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lm_dynamics.checkpoints.inventory import fields_of
from lm_dynamics.checkpoints.reading import Reading
from lm_dynamics.checkpoints.unpickling import Inert

MAX_PLACES = 5_000
MAX_RESERVED_IDS = 4  # a map may leave its first ids to padding and the like
_TELLING_NAME = re.compile(r"vocab|dictionary|tokenizer|alphabet|chars|itos", re.IGNORECASE)


def find_stored(content: Any) -> Iterator[list[str]]:
    """Every list of tokens and every map between tokens and ids, the shallowest first."""
    queue = deque([("", content)])
    seen: set[int] = set()
    while queue and len(seen) < MAX_PLACES:
        name, value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if tokens := _keras_tokens(value):
            yield tokens
        elif isinstance(value, str):
            if len(set(value)) == len(value):  # an alphabet, not a path that is as long as one
                yield list(value)
        elif tokens := as_tokens(value):
            yield Reading(tokens, ranked=_counts_from_one(value))
        elif len(queue) < 10 * MAX_PLACES:
            queue.extend(child for child in _children(name, value) if _may_hold_one(*child))


def as_tokens(value: Any) -> list[str] | None:
    """The tokens in order of their ids, if `value` is a list of them or a map either way round."""
    if isinstance(value, Mapping):
        if all(isinstance(number, int) for number in value.values()):
            value = _by_id(list(value.values()), list(value))
        elif all(isinstance(key, int) or _is_digits(key) for key in value):  # JSON keys are text
            value = _by_id([int(key) for key in value], list(value.values()))
    if not isinstance(value, list | tuple) or not all(isinstance(t, str | bytes) for t in value):
        return None
    return [t if isinstance(t, str) else t.decode("utf-8", "backslashreplace") for t in value]


def _keras_tokens(value: Any) -> list[str] | None:
    """The tokens of a Keras `Tokenizer`: the object, its `to_json()` or its `get_config()`."""
    if isinstance(value, str):
        value = _parsed(value)
        value = value.get("config") if isinstance(value, dict) else None
    fields = fields_of(value) or getattr(value, "__dict__", {})
    if not all(key in fields for key in ("word_index", "num_words", "filters")):
        return None
    index, limit, unknown = (fields.get(key) for key in ("word_index", "num_words", "oov_token"))
    tokens = as_tokens(_parsed(index) if isinstance(index, str) else index) or []
    limit = limit if isinstance(limit, int) and limit > 0 else None
    used = [t if limit is None or i < limit else f"<unused {i}>" for i, t in enumerate(tokens)]
    return Reading(used, unknown=unknown if unknown in used else None, ranked=True, limit=limit)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _counts_from_one(value: Any) -> bool:
    """As Keras's `word_index` and `index_word` do, to which people often append a padding id 0."""
    if not isinstance(value, Mapping):
        return False
    are_ids = all(isinstance(number, int) for number in value.values())
    ids = list(value.values()) if are_ids else [int(key) for key in value]
    return min(ids) == 1 or ids == [*range(1, len(ids)), 0]


def _is_digits(key: Any) -> bool:
    return isinstance(key, str) and key.isdecimal() and len(key) < 10


def _by_id(ids: list[int], tokens: list[Any]) -> list[Any] | None:
    """None for counts, which repeat or leave gaps."""
    first = min(ids, default=0)
    if not 0 <= first <= MAX_RESERVED_IDS or sorted(ids) != list(range(first, first + len(ids))):
        return None
    by_id = dict(zip(ids, tokens, strict=True))
    return [by_id.get(i, f"<reserved {i}>" if i else "<pad>") for i in range(first + len(ids))]


def _children(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return [(name, item) for item in value[:20]]
    fields = fields_of(value) or getattr(value, "__dict__", {})
    children = [(key, item) for key, item in fields.items() if isinstance(key, str)][:500]
    return [*children, (name, value.items)] if isinstance(value, Inert) else children


def _may_hold_one(name: str, value: Any) -> bool:
    """Live objects lead to a whole training job, so only those named for it are opened."""
    if name.startswith("_flat_weights") or name in ("_all_weights", "_metadata"):
        return False
    if isinstance(value, Mapping | list | tuple | Inert | nn.Module):
        return True
    is_object = hasattr(value, "__dict__") and not isinstance(value, type)
    return (is_object or isinstance(value, str)) and bool(_TELLING_NAME.search(name))
