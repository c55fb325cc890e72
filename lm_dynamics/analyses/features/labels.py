"""The features of each word: from the text itself, from a treebank, and from the user's files."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.text.labelled import ABSENT
from lm_dynamics.text.running import Indices, RunningText, holding

Values = NDArray[np.float64]
"""One for each word; NaN where the feature is not defined."""

_MOST_VALUES = 20  # of one labelling, that each become a feature


def text_features(text: RunningText, places: Indices) -> dict[str, Values]:
    """Those that need no labels."""
    words, counts = [text.words[n] for n in places], Counter(map(str.lower, text.words))
    features = {
        "inside_quotes": text.enclosed[0, places],
        "inside_brackets": text.enclosed[1, places],
        "sentence_position": _since(text.sentence_starts, places),
        # In a single document it would only be the order of the passages.
        "document_position": _since(text.document_starts, places) * (len(text.documents) > 1),
        "word_length": list(map(len, words)),
        "log_frequency": np.log([counts[word.lower()] for word in words]),
    }
    return {name: np.asarray(values, np.float64) for name, values in features.items()}


def label_features(name: str, labels: Sequence[str]) -> dict[str, Values]:
    """Numbers are one feature. Otherwise each common label is one, such as `pos=NOUN`."""
    column = pd.Series(labels)
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(np.float64)
    if (np.isfinite(numbers) | (column == ABSENT)).all():
        return {name: numbers}
    values = [value for value, _ in Counter(labels).most_common()]
    if len(values) == 2 and ABSENT not in values:  # the commoner one would say the same again
        values = values[1:]
    values = [value for value in values if value != ABSENT][:_MOST_VALUES]
    return {f"{name}={value}": np.asarray(column == value, np.float64) for value in sorted(values)}


def _since(starts: Indices, places: Indices) -> Indices:
    return places - starts[holding(starts, places)]
