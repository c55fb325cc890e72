"""What a model predicts: a text's perplexity, the next token, text of its own, and surprisal."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.core.errors import DataError, warn
from lm_dynamics.models.arithmetic import chunks, measuring, own_products
from lm_dynamics.models.protocol import Ids, Network, gathered, readout_of
from lm_dynamics.models.settings import Sampling
from lm_dynamics.models.trees import Index, Tree, padded
from lm_dynamics.models.units import Units, holding
from lm_dynamics.text.codec import Codec, WordReader, Written
from lm_dynamics.text.documents import Sentence
from lm_dynamics.text.files import read_decoded
from lm_dynamics.text.reading import MAX_WORDS, parse_text, read_text
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.subwords import SubwordTokenizer

_WINDOWS_AT_ONCE = 16
_UNSTATED_CONTEXT = 2048  # what Bloom and Mamba were trained on
# A name with a suffix, or one word of ASCII such as `anna_karenina` or `corpus/`.
_LIKE_A_PATH = re.compile(r".{1,250}\.[a-z]\w{0,5}|[\w~./\\:-]*[\w/]", re.ASCII)
_COLUMNS = ["sentence", "index", "word", "surprisal", "unknown", "tokens"]
_TYPES = dict(zip(_COLUMNS, (int, int, str, float, bool, int), strict=True))
_TOKENS_AT_ONCE = 8192  # with their padding
# A token goes on with a word, starts with a space or with other white space, or ends a text.
_INNER, _SPACED, _BREAK, _END = _KINDS = range(4)


def perplexity(
    network: Network, codec: Codec, text: str | Path, data: DataSettings | None = None
) -> float:
    readout_of(network)
    ids = _ids_of_text(codec, text, data or DataSettings())
    _warn_of_unknowns(codec, ids, "the text")
    return float(np.exp(mean_loss(network, codec, ids)))


def mean_loss(network: Network, codec: Codec, ids: Index) -> float:
    """Nats a token, over a text of any length."""
    lead = lead_of(codec)
    first = 0 if len(lead) else 1  # with no lead, nothing predicts the first token
    if len(ids) <= first:
        raise DataError("the text has no token to score.\nGive a longer one.")
    spans, total = windows(network, len(lead), len(ids)), 0.0
    for some in (spans[n : n + _WINDOWS_AT_ONCE] for n in range(0, len(spans), _WINDOWS_AT_ONCE)):
        at = [np.arange(scored - start, end - start) for start, scored, end in some]
        scores = network.score([ids[start:end] for start, _, end in some], at, lead).cpu().double()
        total += sum(float(row[places].sum()) for row, places in zip(scores, at, strict=True))
    return -total / (len(ids) - first)


def windows(network: Network, lead: int, length: int) -> list[tuple[int, int, int]]:
    """Where each window of a text starts, is first scored, and ends. `lead` tokens precede each.

    Windows overlap by half, so that each token follows at least half a context. Only a recurrent
    model reads any text whole, since its memory does not grow with the text.
    """
    limit = network.max_context or (_UNSTATED_CONTEXT if network.has_positions else None)
    size = limit - lead if limit else length
    ends = [*range(size, length, max(size // 2, 1)), length]
    firsts = [0 if lead else 1, *ends[:-1]]
    return [(max(end - size, 0), first, end) for first, end in zip(firsts, ends, strict=True)]


def next_token(network: Network, codec: Codec, prompt: str) -> "pd.Series[float]":
    logits = _predictor(network, codec)(_ids_of_prompt(codec, prompt))
    tokens = pd.Index(codec.vocabulary.tokens, name="token")
    probabilities = pd.Series(logits.softmax(0).numpy(), tokens, name="probability")
    return probabilities.sort_values(ascending=False, kind="stable")


def generate(network: Network, codec: Codec, prompt: str, sampling: Sampling) -> str:
    predict, rng = _predictor(network, codec), np.random.default_rng(sampling.seed)
    prompt_ids, drawn = _ids_of_prompt(codec, prompt), list[int]()
    for _ in range(sampling.tokens):
        logits = predict(drawn[-1:] or prompt_ids)
        if sampling.temperature:
            # Shifted first, so that a tiny temperature leaves the likeliest and no infinity.
            shares = ((logits - logits.max()) / sampling.temperature).softmax(0)
            drawn.append(int(rng.choice(len(logits), p=shares.numpy())))
        else:
            drawn.append(int(logits.argmax()))
    return _continued(codec, prompt, prompt_ids, drawn)


def _predictor(network: Network, codec: Codec) -> Callable[[Ids], Tensor]:
    """A function that reads some more ids, and gives the logits of the token after them."""
    readout, read, lead = readout_of(network), network.reader(codec.start), lead_of(codec)
    waiting, packed = list(lead[len(codec.start) :]), dict[Tensor, Tensor]()

    def predict(ids: Ids) -> Tensor:
        if not len(ids) and not len(lead):
            raise DataError(
                "this model reads no start or end token, so it cannot begin a text.\n"
                "Give a prompt, or name a token: load.start_token=TOKEN"
            )
        with measuring(network, packed):
            logits = readout.logits(read([*waiting, *ids]))[0]
        waiting.clear()
        return logits[: len(codec.vocabulary)].cpu().double()

    return predict


def lead_of(codec: Codec) -> Index:
    """What is read before a text: the start token, or else the end of a paragraph before it."""
    ending = codec.tokenizer.ending(Sentence((), (), ends_paragraph=True))
    if codec.tokenizer.start_choice or not all(token in codec.vocabulary for token in ending):
        return codec.start
    return codec.vocabulary.encode(ending)


def sentence_start(codec: Codec) -> Index:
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


def _ids_of_text(codec: Codec, text: str | Path, data: DataSettings) -> Index:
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


def _ids_of_prompt(codec: Codec, prompt: str) -> Index:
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


def _as_written(codec: Codec, text: str) -> Index:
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


def _warn_of_unknowns(codec: Codec, ids: Index, name: str) -> None:
    if count := np.count_nonzero(ids == codec.vocabulary.unknown_id):
        warn(
            f"{count:,} of the {len(ids):,} tokens of {name} are read as "
            f"{codec.vocabulary.unknown}, which stands for all that the vocabulary lacks."
        )


def word_surprisals(
    network: Network, codec: Codec, sentences: Iterable[str], units: Units, boundary: bool
) -> pd.DataFrame:
    written, rows = list(map(WordReader(codec), _checked(sentences))), []
    scored = token_surprisals(network, codec, written, units, boundary)
    if not len(sentence_start(codec)):
        warn("This model has no token that starts a sentence, so first words have no surprisal.")
    for number, (each, scores) in enumerate(zip(written, scored, strict=True)):
        # Bin 0 takes the tokens that belong to no word.
        bits, unknowns, tokens = (
            np.bincount(each.owners + 1, weights, len(each.words) + 1)[1:]
            for weights in (scores, each.unknown, None)
        )
        unknown = (unknowns > 0) | (tokens == 0)
        words = zip(each.words, np.where(unknown, np.nan, bits), unknown, tokens, strict=True)
        rows += [(number, index, *values) for index, values in enumerate(words)]
    return pd.DataFrame(rows, columns=_COLUMNS).astype(_TYPES)


@own_products()
def token_surprisals(
    network: Network,
    codec: Codec,
    texts: Sequence[Written],
    units: Units | None = None,
    boundary: bool = True,
) -> list[NDArray[np.float64]]:
    """The bits of each text's tokens. With no start token, the first has NaN.

    With `boundary`, the sum over a word's tokens is that word's surprisal.
    """
    size = len(readout_of(network).decoder.weight)
    kinds = _kinds(codec, size) if boundary else None
    if any((each.ids < 0).any() for each in texts):
        warn(
            "The vocabulary has no unknown token, so what it lacks is left out of the context of "
            "the words that follow."
        )
    ids, bits = [each.ids[each.ids >= 0] for each in texts], []
    with measuring(network):
        predictions = _predictions(network, ids, sentence_start(codec), units or {}, kinds)
    for each, predicted in zip(texts, predictions, strict=True):
        scores = np.zeros(len(each.ids))
        scores[each.ids >= 0] = predicted[:-1, 0]
        if kinds is not None and len(predicted) > 1:
            with np.errstate(invalid="ignore"):  # with no start, nothing predicts a first word
                scores[each.ids >= 0] += _corrections(each, kinds, predicted[:, 1:])
        bits.append(-scores / math.log(2))
    return bits


def _checked(sentences: Iterable[str]) -> list[str]:
    is_list = isinstance(sentences, Iterable) and not isinstance(sentences, str)
    if isinstance(sentences, pd.DataFrame):
        raise DataError("sentences is a whole table.\nPass its column of sentences.")
    texts = list(sentences) if is_list else [sentences]
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise DataError(
                f"sentence {number} is {text!r:.60}, which is not text.\nPass a list of strings."
            )
    return texts  # type: ignore[return-value]


def _kinds(codec: Codec, size: int) -> Index | None:
    """Each token's kind. None for a model whose own tokens show where a word ends."""
    tokenizer, vocabulary = codec.tokenizer, codec.vocabulary
    if not isinstance(tokenizer, SubwordTokenizer) or tokenizer.spaced_ids is None:
        return None
    ids, kinds = np.arange(size), np.full(size, _INNER)
    named = vocabulary.find(filter(None, (tokenizer.start_token, tokenizer.end_token)))
    ends = {*vocabulary.special_ids, *named.tolist()} - {vocabulary.unknown_id}
    kinds[np.isin(ids, list(ends))] = _END
    for kind, members in zip((_SPACED, _BREAK), tokenizer.spaced_ids, strict=True):
        kinds[np.isin(ids, members)] = kind
    return kinds


def _corrections(text: Written, kinds: Index, masses: NDArray[np.float64]) -> NDArray[np.float64]:
    """What each token's log-probability gains, so that a word's sum is the word's probability.

    That a boundary follows a word is moved from the next word to it (Pimentel & Meister 2024; Oh &
    Schuler 2024). `masses` has each kind's log-probability before each token, and after the last.
    """
    ids, owners = text.ids[text.ids >= 0], text.owners[text.ids >= 0]
    following = np.append(kinds[ids], _END)
    # As in the published values, a line break counts only where the text has one.
    ended = np.logaddexp(masses[:, _SPACED], masses[:, _END])
    ended = np.logaddexp(ended, np.where(following == _BREAK, masses[:, _BREAK], -np.inf))
    # A token such as ".\n" holds the space after its word, so nothing is moved there.
    is_between_words = np.diff(owners, prepend=-1, append=-1) != 0
    moved = np.where(is_between_words & (following != _INNER), ended, 0)
    if following[0] != _SPACED:
        moved[0] = np.logaddexp.reduce(masses[0, [_INNER, _BREAK, _END]])
    return np.diff(moved)


def _predictions(
    network: Network, rows: list[Index], start: Index, units: Units, kinds: Index | None
) -> list[NDArray[np.float64]]:
    """For each row, (tokens + 1, 5): the log-probability of its next token, and of each kind.

    A row that outgrows the context is read in windows.
    """
    predictions = [np.full((len(row) + 1, 1 + len(_KINDS)), np.nan) for row in rows]
    pieces = []
    for row, predicted in zip(rows, predictions, strict=True):
        targets = np.append(row, 0)
        for begin, first, end in windows(network, len(start), len(row)) if len(row) else ():
            ids = np.concatenate([start, row[begin:end]])
            scored = slice(first, end + (end == len(row)))
            at = np.arange(scored.start, scored.stop) + len(ids) - end - 1
            pieces.append((ids, at, targets[scored], predicted[scored]))
    pieces.sort(key=lambda piece: len(piece[0]))
    while pieces:
        count = max(1, _TOKENS_AT_ONCE // len(pieces[-1][0]))
        inputs, places, following, outputs = zip(*pieces[-count:], strict=True)
        del pieces[-count:]
        tops = _tops(network, inputs, places, units)
        values = torch.cat([*_decoded(network, tops, np.concatenate(following), kinds)]).cpu()
        for output, part in zip(outputs, values.split(list(map(len, outputs))), strict=True):
            output[:] = part.numpy()
    return predictions


def _tops(network: Network, rows: Sequence[Index], at: Sequence[Index], units: Units) -> Tensor:
    """The top output at the positions `at` of each row in turn, with `units` held at zero."""
    if not units:
        return gathered(network.activations(rows, network.outputs[-1:], at))[network.outputs[-1]]
    tree = Tree.of(padded(rows))
    wanted = np.concatenate([path[places] for path, places in zip(tree.paths, at, strict=True)])
    nodes = torch.as_tensor(wanted, device=network.device)
    return next(network.read_tree(tree, nodes, holding([units])))[0]


def _decoded(
    network: Network, tops: Tensor, targets: Index, kinds: Index | None
) -> Iterator[Tensor]:
    """The rows of `_predictions`, a few at a time."""
    readout = readout_of(network)
    size = len(readout.decoder.weight)
    kinds = np.full(size, _INNER) if kinds is None else kinds
    members = [torch.as_tensor(np.flatnonzero(kinds == k), device=tops.device) for k in _KINDS]
    parts, wanted = chunks(len(tops), size, tops.device), torch.as_tensor(targets).to(tops.device)
    for top, target in zip(tops.chunk(parts), wanted.chunk(parts), strict=True):
        logits = readout.logits(top)
        sums = torch.stack([logits.index_select(1, ids).logsumexp(1) for ids in members], 1)
        values = torch.cat([logits.gather(1, target[:, None]), sums], 1).cpu().double()
        yield values - values[:, 1:].logsumexp(1, keepdim=True)
