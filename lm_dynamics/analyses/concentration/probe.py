"""The concentration of gradients and activations by word type, and how it goes with frequency."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, mode
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lm_dynamics.analyses.concentration.settings import ConcentrationSettings
from lm_dynamics.analyses.concentration.tables import CLASSES, ConcentrationSummary
from lm_dynamics.core.metrics import Row
from lm_dynamics.measures.concentration import Values, concentration, frequency_correlation
from lm_dynamics.models.arithmetic import chunks, linear, measuring
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import Network, Readout, readout_of
from lm_dynamics.models.softmax import BITS
from lm_dynamics.pipeline.probes.interface import Probing
from lm_dynamics.pipeline.probes.probe_set import Indices, Passage, ProbeSet, outputs_at, shuffled
from lm_dynamics.pipeline.probes.tagger import Tagger
from lm_dynamics.pipeline.probes.tagger_tasks import MORE_TEXT, Skipped
from lm_dynamics.text.codec import EncodedText
from lm_dynamics.text.english import WORD_CLASSES


class Occurrence(NamedTuple):
    document: str
    tag: str
    tokens: list[int]  # the offsets of its own tokens, with the passages laid end to end


class WordSample(NamedTuple):
    """A few occurrences each of many word types, across the range of frequency.

    In running text, most of the softmax's cost would go to the commonest few words.
    """

    ids: list[Indices]  # of each passage that is read
    types: pd.DataFrame  # word, frequency, tag, word_class, length, occurrences
    tokens: Indices  # the offset of each measured token, with the passages laid end to end
    token_types: Indices  # and its row of `types`


@dataclass(frozen=True)
class WordSampler:
    """Reads held-out passages in a seeded order, until the budget of tokens is spent."""

    passages: Sequence[Passage]
    model: LanguageModel
    settings: ConcentrationSettings
    warmup: int
    seed: int

    def draw(self, frequencies: Mapping[str, int], pos: Tagger | None) -> WordSample:
        rng, budget = np.random.default_rng(self.seed), self.settings.concentration_tokens
        read = []
        for passage in shuffled(self.passages, rng):
            text = passage.encoded(self.model)
            if (budget := budget - len(text.ids)) < 0:
                break
            read.append((passage, text))
        by_type: defaultdict[str, list[Occurrence]] = defaultdict(list)
        for word, occurrence in self._occurrences(read, pos):
            by_type[self.model.tokenizer.fold(word)].append(occurrence)
        words = self._choose_types(by_type, frequencies)
        chosen = [_spread(by_type[word], rng)[: self.settings.max_occurrences] for word in words]
        tags = [mode(o.tag for o in by_type[word]) for word in words]
        lengths = [len(word) for word in words]
        if self.model.codec.by_subword:
            lengths = [round(fmean(len(o.tokens) for o in some)) for some in chosen]
        types = {
            "word": words,
            "frequency": [frequencies[word] for word in words],
            "tag": tags,
            "word_class": [WORD_CLASSES.get(tag, "") for tag in tags],
            "length": lengths,
            "occurrences": [len(occurrences) for occurrences in chosen],
        }
        pairs = [(t, row) for row, some in enumerate(chosen) for o in some for t in o.tokens]
        tokens, token_types = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        return WordSample([text.ids for _, text in read], pd.DataFrame(types), tokens, token_types)

    def _occurrences(
        self, read: list[tuple[Passage, EncodedText]], pos: Tagger | None
    ) -> Iterator[tuple[str, Occurrence]]:
        """The known words beyond the warm-up with tokens of their own, inside their passage."""
        vocabulary, warmup = self.model.vocabulary, self.warmup
        between_words = {*vocabulary.special_ids, *vocabulary.find([" "]).tolist()}
        # Words of the labelled text keep their tags from it, and the tagger labels the others.
        lexicon, passages = pos.lexicon if pos else {}, [p.words for p, _ in read]
        guesses = iter(pos.predict(passages, warmup)) if pos and passages else itertools.repeat("")
        offset = 0
        for passage, text in read:
            ids = text.ids.tolist()
            starts, ends = text.word_starts.tolist(), text.word_ends.tolist()
            for word, start, end in list(zip(passage.words, starts, ends, strict=True))[warmup:]:
                tag = lexicon.get(word, next(guesses))
                tokens = [offset + i for i in range(start, end) if ids[i] not in between_words]
                is_inside = tokens and offset < tokens[0] and tokens[-1] + 1 < offset + len(ids)
                if is_inside and vocabulary.unknown_id not in ids[start:end]:
                    yield word, Occurrence(passage.document, tag, tokens)
            offset += len(ids)

    def _choose_types(
        self, by_type: Mapping[str, list[Occurrence]], frequencies: Mapping[str, int]
    ) -> list[str]:
        """Choose types evenly spaced in rank of training frequency, the commonest first."""
        fewest = self.settings.min_occurrences
        words = [w for w, some in by_type.items() if len(some) >= fewest and frequencies.get(w)]
        words.sort(key=lambda word: (-frequencies[word], word))
        ranks = np.linspace(0, len(words) - 1, min(self.settings.types, len(words)))
        return [words[round(rank)] for rank in ranks]


def _spread(occurrences: list[Occurrence], rng: np.random.Generator) -> list[Occurrence]:
    """In random order, but one from every document before a second from any."""
    turns = defaultdict[str, Iterator[int]](itertools.count)
    drawn = [occurrences[index] for index in rng.permutation(len(occurrences))]
    return sorted(drawn, key=lambda occurrence: next(turns[occurrence.document]))


# Steps by words. On a CPU, a tile of logits stays in the cache from one product to the next.
_CPU_TILE, _GPU_TILE = (512, 4096), (4096, 32_768)
_Block = tuple[int, Tensor, Tensor, Tensor]  # of the decoder: first id, rows, transpose and bias


def gradients_and_rows(network: Network, top: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    """With respect to `top`, the gradients of each step's loss and of its target's logit.

    The second is the target's row of the decoder, as the top layer sees it. The loss itself, which
    the same softmax gives, comes third, in bits.
    """
    readout = readout_of(network)
    if not len(top):
        return top, top, top.sum(1)
    with measuring(network):
        if readout.is_linear:
            return _in_closed_form(readout, top, targets)
        parts = chunks(len(top), len(readout.decoder.weight), top.device)
        with torch.inference_mode(False), torch.enable_grad():
            pairs = zip(top.chunk(parts), targets.chunk(parts), strict=True)
            results = [_by_autograd(readout, *pair) for pair in pairs]
    return tuple(map(torch.cat, zip(*results, strict=True)))


def _by_autograd(readout: Readout, top: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    x, column = top.clone().requires_grad_(), targets[:, None]
    logits = readout.logits(x)
    bits = (logits.logsumexp(1) - logits.detach().gather(1, column)[:, 0]).detach() * BITS
    weights = logits.detach().softmax(dim=1).scatter_(1, column, 0.0)
    # When p is nearly 1, p - 1 loses its digits, but the other words' sum does not.
    weights.scatter_(1, column, -weights.sum(dim=1, keepdim=True))
    (gradients,) = torch.autograd.grad(logits, x, weights, retain_graph=True)
    (rows,) = torch.autograd.grad(logits, x, weights.zero_().scatter_(1, column, 1.0))
    return gradients, rows, bits


def _in_closed_form(readout: Readout, top: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    """The gradient is Wᵀ(p - onehot(target))."""
    steps, words = _CPU_TILE if top.is_cpu else _GPU_TILE
    weight, bias = readout.decoder.weight, readout.decoder.bias * BITS
    blocks = [
        (n * words, rows, rows.T.contiguous(), bias[n * words : (n + 1) * words])
        for n, rows in enumerate(weight.split(words))
    ]
    features, parts, losses = readout.features(top) * BITS, [], []
    for x, wanted in zip(features.split(steps), targets.split(steps), strict=True):
        logits = torch.linalg.vecdot(x, weight[wanted]) + bias[wanted]
        pull, share, loss = _other_words(blocks, x, wanted[:, None], logits[:, None])
        # When p is nearly 1, p - 1 loses its digits, but the other words' sum does not.
        parts.append(pull - share * weight[wanted])
        losses.append(loss[:, 0])
    gradients, rows, bits = torch.cat(parts), weight[targets], torch.cat(losses)
    if readout.projection is None:
        return gradients, rows, bits
    return gradients @ readout.projection.weight, rows @ readout.projection.weight, bits


def _other_words(
    blocks: list[_Block], x: Tensor, targets: Tensor, target_logits: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Over every word but the target, the sum of p times its row and the sum of p; and the loss."""
    # Both sums are in units of 2 ** peak, the largest logit so far.
    peak, weighted, total = target_logits, torch.zeros_like(x), torch.zeros_like(target_logits)
    for first, rows, transposed, bias in blocks:
        logits = linear(x, rows, bias)  # (steps, words)
        column = (targets - first).clamp(0, len(rows) - 1)
        logits.scatter_add_(1, column, torch.where(column == targets - first, -torch.inf, 0.0))
        higher = torch.maximum(peak, logits.amax(dim=1, keepdim=True))
        odds, rescale, peak = logits.sub_(higher).exp2_(), (peak - higher).exp2(), higher
        total = odds.sum(dim=1, keepdim=True).addcmul_(total, rescale)
        weighted = linear(odds, transposed).addcmul_(weighted, rescale)
    whole = total + (target_logits - peak).exp2()
    return weighted / whole, total / whole, peak - target_logits + whole.log2()


_PIECE_TOKENS = 10_000  # that one worker reads at a time
_FEWEST_TYPES, _FEWEST_TYPES_OF_A_TAG = 5, 20


def prepare(job: Probing) -> "ConcentrationProbe":
    settings, pos = job.settings_of(ConcentrationSettings), job.taggers.get(("pos", ""))
    passages = [*job.text.training, *job.text.reserved]
    sampler = WordSampler(passages, job.model, settings, job.settings.warmup, job.seed)
    sample = sampler.draw(job.held_out.word_counts, pos)
    if (types := len(sample.types)) < _FEWEST_TYPES:
        raise Skipped(
            f"only {types} of the model's words occur {settings.min_occurrences} times in the "
            f"held-out text that was read. {MORE_TEXT} Or lower probes.min_occurrences."
        )
    if job.model.network.readout is None:
        reason = "the model has no decoder, so it has no loss. Load it with its output layer."
        job.skip("gradient", reason)
    tokens, occurrences = sum(map(len, sample.ids)), int(sample.types["occurrences"].sum())
    job.record(ConcentrationSummary(tokens=tokens, types=types, occurrences=occurrences))
    return ConcentrationProbe(sample)


class ConcentrationProbe:
    """It reads a sample of words of its own, because few types recur often in the probe set."""

    def __init__(self, sample: WordSample) -> None:
        self._sample = sample
        self._ids = np.concatenate(sample.ids).astype(np.int64)
        # The step before a token predicts it, and its own step reads it.
        self._steps = np.union1d(sample.tokens - 1, sample.tokens)
        self._predicting = np.searchsorted(self._steps, sample.tokens - 1)
        self._reading = np.searchsorted(self._steps, sample.tokens)
        starts = np.cumsum([0, *map(len, sample.ids[:-1])])
        by_passage = np.split(self._steps, np.searchsorted(self._steps, starts[1:]))
        self._positions = [steps - start for steps, start in zip(by_passage, starts, strict=True)]

    def __call__(self, model: LanguageModel, _: ProbeSet, /) -> Iterator[Row | pd.DataFrame]:
        words = self.words(model)
        yield words
        yield from concentration_rows(words, model)

    def words(self, model: LanguageModel) -> pd.DataFrame:
        """The per-word table, without its `step`."""
        by_step, columns = self._by_step(model), {}
        if "gradient" in by_step:
            columns = {
                "gradient_concentration": by_step["gradient"][self._predicting],
                "input_gradient_concentration": by_step["gradient"][self._reading],
                "decoder_row_concentration": by_step["row"][self._predicting],
            }
        for layer in range(len(model.network.widths)):
            columns[f"activation_concentration_{layer}"] = by_step[layer][self._reading]
        by_token = pd.DataFrame(columns, dtype=np.float64)
        types, of_type = self._sample.types, self._sample.token_types
        words = types.join(by_token.groupby(of_type).mean())
        if "bits" in by_step:  # a word's surprisal is the sum over its tokens
            occurrences, guess = types["occurrences"], math.log2(len(model.vocabulary))
            words["surprisal"] = (
                np.bincount(of_type, by_step["bits"][self._predicting]) / occurrences
            )
            words["chance"] = np.bincount(of_type) * guess / occurrences
        return words

    def _by_step(self, model: LanguageModel) -> dict[int | str, Values]:
        """At each step, the concentration of each layer, `gradient` and `row`, and its `bits`."""
        network, ids, positions = model.network, self._sample.ids, self._positions
        ends = np.cumsum([0, *map(len, positions)])

        def of_passages(some: Indices) -> dict[int | str, list[Tensor]]:
            first, end, parts = some[0], some[-1] + 1, defaultdict[int | str, list[Tensor]](list)
            steps = self._steps[ends[first] : ends[end]]
            targets = torch.as_tensor(self._ids[steps + 1], device=network.device)
            for outputs in outputs_at(model, ids[first:end], positions[first:end]):
                top = outputs[len(network.widths) - 1]
                wanted, targets = targets[: len(top)], targets[len(top) :]
                for layer, x in outputs.items():
                    parts[layer].append(concentration(x))
                if network.readout is not None:
                    gradients, rows, bits = gradients_and_rows(network, top, wanted)
                    parts["bits"].append(bits)
                    parts["gradient"].append(concentration(gradients))
                    parts["row"].append(concentration(rows))
            return parts

        count = min(math.ceil(len(self._ids) / _PIECE_TOKENS), len(ids))
        pieces = network.side_by_side(of_passages, np.array_split(np.arange(len(ids)), count))
        joined = {
            name: torch.cat([x for piece in pieces for x in piece[name]]) for name in pieces[0]
        }
        return {name: values.cpu().numpy() for name, values in joined.items()}


def concentration_rows(words: pd.DataFrame, model: LanguageModel) -> Iterator[Row]:
    """The means over types and the correlations with frequency, from the per-word table."""
    top, by_word = len(model.network.widths) - 1, model.tokenizer.level == "word"
    columns = {
        "gradient_concentration": ("gradient", top, ""),
        "decoder_row_concentration": ("gradient", top, "decoder_row"),
        "input_gradient_concentration": ("input_gradient", top, ""),
        **{f"activation_concentration_{n}": ("activation", n, "") for n in range(top + 1)},
    }
    for group, types in _groups(words):
        if "surprisal" in types and group in CLASSES:
            yield Row("word_surprisal", types["surprisal"].mean(), group=group)
        frequencies = types["frequency"].to_numpy(np.float64)
        # Frequent words are short, and a word's value is a mean over its characters or subwords.
        lengths = None if by_word else types["length"].to_numpy(np.float64)
        for column, (what, layer, control) in columns.items():
            if column not in types:
                continue
            mean = Row(f"{what}_concentration", types[column].mean(), layer, group, control)
            rho = frequency_correlation(types[column].to_numpy(), frequencies, lengths)
            metric = f"{what}_frequency_correlation"
            yield mean
            yield replace(mean, metric=metric, value=rho.spearman)
            yield replace(mean, metric=f"{metric}_pearson", value=rho.pearson)
            yield replace(mean, metric=f"{metric}_types", value=rho.types)


def _groups(words: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "all", words
    for column, fewest in (("word_class", 1), ("tag", _FEWEST_TYPES_OF_A_TAG)):
        for name, types in words.groupby(column):
            if name and len(types) >= fewest:
                yield str(name), types
