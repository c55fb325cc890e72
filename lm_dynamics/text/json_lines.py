"""JSON Lines: one document a line, with an optional topic."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

from lm_dynamics.errors import DataError
from lm_dynamics.text import limits
from lm_dynamics.text.layout import SAMPLE_CHARACTERS
from lm_dynamics.text.records import Record, read_lines
from lm_dynamics.text.settings import DataSettings


def json_records(lines: Iterable[str], name: str, settings: DataSettings) -> Iterator[Record]:
    """A record for each line of the file called `name`."""
    for place, content in json_objects(lines, name):
        if settings.text_field not in content:
            fields = ", ".join(content) or "none"
            raise DataError(
                f"{place} has no field {settings.text_field!r} (it has: {fields}). "
                "Name the one that holds the text: data.text_field=NAME"
            )
        text, topic = content[settings.text_field], content.get(settings.topic_field)
        if not isinstance(text, str | None):
            raise DataError(
                f"{place}: {settings.text_field!r} must be a string. Correct that line."
            )
        # Half of an escaped emoji, as cut-off posts have, could not be written to any file.
        text = (text or "").encode(errors="ignore").decode()
        stream = io.StringIO(text, newline=None)
        yield Record(
            read_lines(stream),
            title=str(content.get("title") or ""),
            topic=None if topic in (None, "") else str(topic),
            sample=stream.getvalue()[:SAMPLE_CHARACTERS],
        )


def json_objects(lines: Iterable[str], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's object, after the words that say where it is. Blank lines are skipped."""
    for number, line in enumerate(_whole(lines, name), start=1):
        if not line.strip():
            continue
        place = f"Line {number:,} of {name}"
        if line.lstrip().startswith("["):
            raise DataError(
                f"{place} starts an array. JSON Lines has one whole object on each line, with no "
                "brackets around them and no commas between them."
            )
        try:
            content = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{place} is not JSON ({getattr(error, 'msg', 'too large')}). "
                "JSON Lines has one whole object on each line."
            ) from None
        if not isinstance(content, dict):
            raise DataError(f"{place} is not an object. JSON Lines has one object on each line.")
        yield place, content


def _whole(lines: Iterable[str], name: str) -> Iterator[str]:
    line = ""
    for part in lines:
        line += part
        if len(line) > limits.RECORD_CHARACTERS:
            raise DataError(
                f"{name} has a record of over {limits.RECORD_CHARACTERS:,} characters. "
                "Divide it, or save it as a plain text file, which may have any size."
            )
        if line.endswith("\n"):
            yield line
            line = ""
    yield line
