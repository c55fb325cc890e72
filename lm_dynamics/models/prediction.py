"""What a model predicts: a text's perplexity, the next token, and text of its own."""

import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.models.arithmetic import measuring
from lm_dynamics.models.protocol import Ids, Network, readout_of
from lm_dynamics.models.settings import Sampling
from lm_dynamics.text.codec import Codec
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.files import read_decoded
from lm_dynamics.text.reading import MAX_WORDS, parse_text, read_text
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.subwords import SubwordTokenizer

_WINDOWS_AT_ONCE = 16
_UNSTATED_CONTEXT = 2048  # what Bloom and Mamba were trained on
# A name with a suffix, or one word of ASCII such as `anna_karenina` or `corpus/`.
_LIKE_A_PATH = re.compile(r".{1,250}\.[a-z]\w{0,5}|[\w~./\\:-]*[\w/]", re.ASCII)


def perplexity(
    network: Network, codec: Codec, text: str | Path, data: DataSettings | None = None
) -> float:
    readout_of(network)
    ids, lead = _ids_of_text(codec, text, data or DataSettings()), lead_of(codec)
    first = 0 if len(lead) else 1  # with no lead, nothing predicts the first token
    if len(ids) <= first:
        raise DataError("the text has no token to score.\nGive a longer one.")
    _warn_of_unknowns(codec, ids, "the text")
    size = window_size(network, len(lead), len(ids))
    spans, total = windows(first, len(ids), size), 0.0
    for some in (spans[n : n + _WINDOWS_AT_ONCE] for n in range(0, len(spans), _WINDOWS_AT_ONCE)):
        rows = [ids[max(end - size, 0) : end] for _, end in some]
        at = [np.arange(len(r) - (b - a), len(r)) for r, (a, b) in zip(rows, some, strict=True)]
        scores = network.score(rows, at, lead).cpu().double()
        total += sum(float(row[places].sum()) for row, places in zip(scores, at, strict=True))
    return float(np.exp(-total / (len(ids) - first)))


def window_size(network: Network, lead: int, length: int) -> int:
    """How many of a text's `length` tokens are read at once, after `lead` others.

    Only a recurrent model reads any text whole, since its memory does not grow with the text.
    """
    limit = network.max_context or (_UNSTATED_CONTEXT if network.has_positions else None)
    return limit - lead if limit else length


def windows(first: int, length: int, size: int) -> list[tuple[int, int]]:
    """The positions that each window scores, from and to. It reads the `size` up to their end.

    Windows overlap by half, so that each token follows at least half a context.
    """
    ends = [*range(size, length, max(size // 2, 1)), length]
    return list(zip([first, *ends], ends, strict=False))


def next_token(network: Network, codec: Codec, prompt: str) -> "pd.Series[float]":
    logits = _predictor(network, codec)(_ids_of_prompt(codec, prompt))
    tokens = pd.Index(codec.vocabulary.tokens, name="token")
    probabilities = pd.Series(_softmax(logits[: len(tokens)]), tokens, name="probability")
    return probabilities.sort_values(ascending=False, kind="stable")


def generate(network: Network, codec: Codec, prompt: str, sampling: Sampling) -> str:
    predict, rng = _predictor(network, codec), np.random.default_rng(sampling.seed)
    prompt_ids, drawn = _ids_of_prompt(codec, prompt), list[int]()
    for _ in range(sampling.tokens):
        logits = predict(drawn[-1:] or prompt_ids)[: len(codec.vocabulary)]
        if sampling.temperature:
            drawn.append(int(rng.choice(len(logits), p=_softmax(logits, sampling.temperature))))
        else:
            drawn.append(int(logits.argmax()))
    return _continued(codec, prompt, prompt_ids, drawn)


def _predictor(network: Network, codec: Codec) -> Callable[[Ids], NDArray[np.float64]]:
    """A function that reads some more ids, and gives the logits of the token after them."""
    readout, read, lead = readout_of(network), network.reader(codec.start), lead_of(codec)
    waiting = list(lead[len(codec.start) :])
    packed: dict[torch.Tensor, torch.Tensor] = {}

    def predict(ids: Ids) -> NDArray[np.float64]:
        if not len(ids) and not len(lead):
            raise DataError(
                "this model reads no start or end token, so it cannot begin a text.\n"
                "Give a prompt, or name a token: load.start_token=TOKEN"
            )
        with measuring(network, packed):
            logits = readout.logits(read([*waiting, *ids]))[0]
        waiting.clear()
        return logits.cpu().double().numpy()

    return predict


def _softmax(logits: NDArray[np.float64], temperature: float = 1.0) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):  # a tiny temperature leaves only the likeliest
        weights = np.exp((logits - logits.max()) / temperature)
    return weights / math.fsum(weights)


def lead_of(codec: Codec) -> NDArray[np.int64]:
    """What is read before a text: the start token, or else the end of a paragraph before it."""
    ending = codec.tokenizer.ending(Sentence((), (), ends_paragraph=True))
    if codec.tokenizer.start_choice or not all(token in codec.vocabulary for token in ending):
        return codec.start
    return codec.vocabulary.encode(ending)


def sentence_start(codec: Codec) -> NDArray[np.int64]:
    """What is read before a lone sentence. A model with no token for that reads a full stop."""
    tokenizer, vocabulary = codec.tokenizer, codec.vocabulary
    if tokenizer.start_choice:
        return codec.start
    start = np.concatenate([lead_of(codec), vocabulary.encode(tokenizer.opening())])
    if len(start):
        return start
    stop = tokenizer.spell(Sentence((".",), (True,)))[0]
    return vocabulary.encode(token for token in stop if token in vocabulary)


def names_a_path(text: str) -> bool:
    """Whether it is a path, even a mistyped one, and not the text itself."""
    return os.path.exists(os.path.expanduser(text)) or bool(_LIKE_A_PATH.fullmatch(text))  # noqa: PTH110, PTH111


def _ids_of_text(codec: Codec, text: str | Path, data: DataSettings) -> NDArray[np.int64]:
    if not isinstance(text, str | Path):
        raise DataError(f"text is a {type(text).__name__}.\nPass a path, or one string.")
    path = os.path.expanduser(text)  # noqa: PTH111  (Path's methods raise on a long text)
    is_path = isinstance(text, Path) or names_a_path(text)
    tokenizer = codec.tokenizer
    verbatim = isinstance(tokenizer, SubwordTokenizer) and tokenizer.end_token is None
    if verbatim and is_path and path.endswith(".txt") and Path(path).is_file():
        text, is_path = read_decoded(path, data.encoding), False
    if is_path:
        documents = read_text(text, codec.tokenizer, data)
        if sum(len(s.words) for d in documents for s in d.sentences) >= MAX_WORDS:
            warn(f"The perplexity is that of the first {MAX_WORDS:,} words of {text}.")
    elif verbatim:
        return _as_written(codec, str(text))
    else:
        documents = parse_text(str(text), codec.tokenizer)
    return codec.encode(codec.readable(documents, "the text")).ids


def _ids_of_prompt(codec: Codec, prompt: str) -> NDArray[np.int64]:
    """As a text that goes on: its last line is not closed, and its last word may be a part."""
    if not isinstance(prompt, str):
        raise DataError(f"the prompt is a {type(prompt).__name__}.\nPass one string.")
    if codec.by_subword:
        return _as_written(codec, prompt)
    tokenizer, ending = codec.tokenizer, prompt[len(prompt.rstrip()) :]
    tokens = tokenizer.tokenize(prompt)
    ends_sentence = tokenizer.eos == "sentence" and prompt.rstrip().endswith((".", "!", "?"))
    if "\n" not in ending and not ends_sentence:
        if tokens[-1:] == [tokenizer.eos_token] and not prompt.endswith(tokenizer.eos_token):
            tokens.pop()
        if codec.by_character and tokenizer.spaces != "none" and tokens:
            tokens[-1:] = [tokens[-1]] * (tokens[-1] != " ") + [" "] * bool(ending)
    ids = codec.vocabulary.encode(tokens)
    _warn_of_unknowns(codec, ids, "the prompt")
    return ids


def _as_written(codec: Codec, text: str) -> NDArray[np.int64]:
    """A subword tokeniser's own ids, without the special tokens that it puts around a text."""
    assert isinstance(codec.tokenizer, SubwordTokenizer)
    return codec.vocabulary.encode(token for token, _ in codec.tokenizer.located(text))


def _continued(codec: Codec, prompt: str, ids: Ids, drawn: Sequence[int]) -> str:
    tokenizer, decode = codec.tokenizer, codec.vocabulary.decode
    if isinstance(tokenizer, SubwordTokenizer):
        before, whole = (tokenizer.detokenize(decode(each)) for each in (ids, [*ids, *drawn]))
        return prompt + whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071
    parts = [prompt]
    for token in decode(drawn):
        written = "\n" if token == tokenizer.eos_token else token
        apart = not codec.by_character and parts[-1][-1:].strip() and written != "\n"
        parts.append(" " + written if apart else written)
    return "".join(parts)


def _warn_of_unknowns(codec: Codec, ids: NDArray[np.int64], name: str) -> None:
    if count := np.count_nonzero(ids == codec.vocabulary.unknown_id):
        warn(
            f"{count:,} of the {len(ids):,} tokens of {name} are read as "
            f"{codec.vocabulary.unknown}, which stands for all that the vocabulary lacks."
        )
