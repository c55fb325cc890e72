"""Checking a loaded model on real text, since a vocabulary in the wrong order raises no error."""

import logging
import math
from dataclasses import asdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.checkpoints import native
from lm_dynamics.core.errors import CheckpointError, DataError, warn
from lm_dynamics.core.summary import LoadCheck, ModelFacts
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import gathered, readout_of
from lm_dynamics.text.codec import MOST_UNKNOWN, EncodedText
from lm_dynamics.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 20_000
FEWEST_SAMPLE_TOKENS = 2_000
FULL_SAMPLE_PARAMETERS = 3_000_000  # a larger model reads fewer tokens, in proportion
PASSAGE_TOKENS = 250
LEAST_GAIN = 1.25  # any trained model's shuffled perplexity is this many times its real one


def model_facts(model: LanguageModel, state: str | None = None) -> ModelFacts:
    """What summary.json says of a model. `state` is the site to study, if not the default one."""
    network = model.network
    state = state or network.state_names[-1]
    counts = {site.layer: network.space(site).count for site in network.sites if site.name == state}
    facts = ModelFacts(
        architecture=network.describe(),
        level=model.tokenizer.level,
        cell=network.kind,
        recurrent=network.is_recurrent,
        sites=list(network.state_names),
        state=state,
        widths=[counts.get(layer, 0) for layer in range(len(network.widths))],
        parameters=_parameters(model),
    )
    if network.max_context:
        facts.max_context = network.max_context
    return facts


def _parameters(model: LanguageModel) -> int:
    return sum(weight.numel() for weight in model.network.parameters())


def check_loaded(model: LanguageModel, text: EncodedText) -> LoadCheck:
    """Log and return the architecture, the unknown rate, and perplexity in order and shuffled."""
    if len(text.ids) < 2:
        raise DataError("the text has fewer than two tokens.\nPass a longer one: text=PATH")
    architecture = model.network.describe()
    log.info("Model: %s. It reads %s.", architecture, _described(model.tokenizer))
    log.info(f"Unknown tokens: {text.unknown_tokens:,} of {len(text.ids):,}.")
    if text.unknown_rate > MOST_UNKNOWN:
        warn(
            f"the model reads {text.unknown_rate:.0%} of this text as unknown, so its results say "
            "little about real language. Use a text closer to its training data, or check vocab=, "
            "load.lowercase= and load.level=."
        )
    checked = LoadCheck(
        architecture=architecture,
        format=model.origin.format,
        tokenizer={k: v for k, v in asdict(model.tokenizer).items() if k != "definition"},
        unknown_rate=text.unknown_rate,
        unknown_tokens=text.unknown_tokens,
        perplexity=None,
        shuffled_perplexity=None,
        tokens=0,
    )
    if model.network.readout is None:
        warn(
            "the model has no decoder, so perplexity, ablation and gradients are skipped, and "
            "nothing confirms the vocabulary's order. If its embedding is its decoder, pass "
            "load.decoder=tied."
        )
        return checked
    scores = _check_order(model, _sample(text.ids, model, SAMPLE_TOKENS))
    checked.perplexity, checked.shuffled_perplexity, checked.tokens = scores
    return checked


def sample_loss(model: LanguageModel, ids: NDArray[np.int64]) -> float:
    """Nats per token on a small sample of a text, the same for each snapshot of a series."""
    return float(_losses(model, _sample(ids, model, FEWEST_SAMPLE_TOKENS)).mean())


def _sample(ids: NDArray[np.int64], model: LanguageModel, tokens: int) -> Tensor:
    """Passages spread evenly over the text: (time, passages)."""
    share = min(1.0, FULL_SAMPLE_PARAMETERS / _parameters(model))
    wanted = max(FEWEST_SAMPLE_TOKENS, int(tokens * share))
    length = min(PASSAGE_TOKENS + 1, len(ids))
    if limit := model.network.max_context:
        length = min(length, limit - len(model.codec.start))
    count = min(wanted // PASSAGE_TOKENS, len(ids) // length)
    starts = np.linspace(0, len(ids) - length, count).astype(np.int64)
    return torch.from_numpy(ids[np.arange(length)[:, None] + starts])


def _check_order(model: LanguageModel, ids: Tensor) -> tuple[float, float, int]:
    """The perplexity in order and shuffled, and how many tokens were scored."""
    order = torch.randperm(ids.numel(), generator=torch.Generator().manual_seed(0))
    real = _losses(model, ids)
    perplexity, scored = _perplexity(real), real.numel()
    shuffled = _perplexity(_losses(model, ids.flatten()[order].view_as(ids)))
    log.info(f"Perplexity on {scored:,} tokens: {perplexity:,.1f} (shuffled: {shuffled:,.1f}).")
    is_ours = model.origin.format == native.FORMAT
    if not is_ours:
        _refuse_backward(model, ids, real, min(shuffled, len(model.vocabulary)))
    if not shuffled > LEAST_GAIN * perplexity:
        cause = (
            "It has hardly learned word order yet, or this text is unlike its training data."
            if is_ours
            else "Unless it is untrained, the vocabulary is in the wrong order or the layout was "
            "misread, and every result will be meaningless. Check vocab= and the load.* settings."
        )
        warn(
            f"the model does hardly better on real text (perplexity {perplexity:,.1f}) than on the "
            f"same tokens shuffled ({shuffled:,.1f}). {cause}"
        )
    elif not is_ours and model.tokenizer.level == "word":
        _check_endings(model, ids)
    return perplexity, shuffled, scored


def _losses(model: LanguageModel, ids: Tensor) -> Tensor:
    scores = model.network.score(ids.T.numpy(), prefix=model.codec.start)
    return -scores[:, 1:].T.cpu().double()


def _perplexity(losses: Tensor) -> float:
    return float(losses.mean().exp())


def _refuse_backward(model: LanguageModel, ids: Tensor, losses: Tensor, chance: float) -> None:
    """Weights do not show that a model reads backwards, but it predicts reversed text better."""
    few = max(1, ids.shape[1] // 4)
    forward, backward = losses[:, :few], _losses(model, ids[:, :few].flip(0))
    gain = float(forward.mean() - backward.mean())
    error = math.sqrt((forward.var(correction=0) + backward.var(correction=0)) / forward.numel())
    # With a wrong vocabulary, either direction may win, so the model must also beat chance.
    predicts = forward.numel() >= PASSAGE_TOKENS and LEAST_GAIN * _perplexity(backward) < chance
    if predicts and gain > max(math.log(LEAST_GAIN), 5 * error):
        raise CheckpointError(
            f"this is a backward model: its perplexity is {_perplexity(backward):,.1f} on reversed "
            f"text and {_perplexity(forward):,.1f} on the text as written.\nUse a forward model."
        )


def _check_endings(model: LanguageModel, ids: Tensor) -> None:
    """A model trained with an end token after each sentence expects one after every full stop."""
    tokenizer, network = model.tokenizer, model.network
    stop, end = model.vocabulary.find([".", tokenizer.eos_token]).tolist()
    stops = ids == stop
    if tokenizer.eos == "none" or stops.sum() < 20:
        return
    readout, at = readout_of(network), [np.flatnonzero(row) for row in stops.T.numpy()]
    top = gathered(network.activations(ids.T.numpy(), [readout.site], at))[readout.site]
    targets = torch.full((len(top),), end, device=network.device)
    expected = float(readout.log_probabilities(top, targets).exp().mean())
    if (expected > 0.8) if tokenizer.eos == "paragraph" else (expected < 0.4):
        other = "sentence" if tokenizer.eos == "paragraph" else "paragraph"
        warn(
            f"the model gives {tokenizer.eos_token} a probability of {expected:.2f} after a full "
            f"stop, yet is fed one after each {tokenizer.eos}. If it was trained with one after "
            f"each {other}, pass load.eos={other}."
        )


def _described(tokenizer: Tokenizer) -> str:
    after = "".join(f" after {token}" for token in tokenizer.start())
    if tokenizer.level == "subword":
        return f"subwords{after}"
    case = "lower-cased " if tokenizer.lowercase else ""
    if tokenizer.level == "word":
        tokens = f"{case}words in the {tokenizer.style} style"
        tokens += f", without the characters {tokenizer.filters!r}" * bool(tokenizer.filters)
    else:
        tokens = f"{case}characters {'without' if tokenizer.spaces == 'none' else 'and'} spaces"
    ending = f"{tokenizer.eos_token!r} after each {tokenizer.eos}"
    return f"{tokens}{after}, with {'no end token' if tokenizer.eos == 'none' else ending}"
