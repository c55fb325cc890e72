"""The studies that replicate.py runs. docs/study.md describes them."""

from dataclasses import dataclass, field, replace
from typing import Literal

StudyName = Literal["architectures", "gpu", "full", "quick", "recipes"]

RATES = (0.0015, 0.003, 0.006, 0.012)
GRID_SHARE = 0.1  # of a model's steps, for which it tries each rate
MORE_SEEDS = (3, 4)


@dataclass(frozen=True)
class Study:
    models: dict[str, str]
    """By name, overrides of train.py, in the order in which they are run."""
    analysis: str
    """Overrides of analyze.py."""
    every_snapshot: bool = True
    """Whether the whole run is analysed, or only its best checkpoint."""
    variants: dict[str, str] = field(default_factory=dict)
    pretrained: dict[str, str] = field(default_factory=dict)
    pretrained_analysis: str = "analysis=study_pretrained"
    matched: tuple[str, ...] = ()
    """The models that are compared with the first of them. Each has a grid, and `MORE_SEEDS`."""
    once: tuple[str, ...] = ()
    """Those that are run with the first seed alone."""
    reading: str | None = None


def chosen_rate(perplexities: dict[float, float]) -> float:
    """The lowest that comes within 1% of the best, since a short run favours high rates."""
    best = min(perplexities.values())
    return min(rate for rate, perplexity in perplexities.items() if perplexity <= 1.01 * best)


_PRETRAINED = {
    "pythia-14m": "hf:EleutherAI/pythia-14m",
    "pythia-70m": "hf:EleutherAI/pythia-70m",
    "distilgpt2": "hf:distilbert/distilgpt2",
}
_WORDS, _CHARACTERS = "experiment=study_full_word", "experiment=study_full_char"
_GRU = f"{_WORDS} model=word_gru"


def _matched(lstm: int, width: int, more: str = "") -> dict[str, str]:
    """Bodies within 10% of each other in parameters, on an embedding of `width`."""
    shared = f"experiment=study_matched model.hidden_size={width} {more}"
    plain = f"{shared} model.hidden_size={lstm} model.embedding_size={width} model.embedding_gain=6"
    heads, deviation = f"model.heads={max(4, width // 64)}", round(width**-0.5, 3)
    return {
        "lstm_matched": plain,
        "transformer": f"{shared} model=transformer {heads} "
        f"+model.config={{initializer_range:{deviation}}}",
        "mamba": f"{shared} model=mamba {heads}",
        "lstm_timescales": f"{plain} model.timescales=[[3,4],inverse_gamma]",
    }


_ARCHITECTURES = Study(
    _matched(160, 128)
    | {"lstm": _WORDS, "gru": _GRU, "char_lstm": _CHARACTERS, "lstm_long": "experiment=study_long"},
    "analysis=study_memory",
    pretrained=_PRETRAINED,
    pretrained_analysis="analysis=study_pretrained analysis.function=[windows] "
    "analysis.window_passages=128 analysis.directions=5 analysis.direction_passages=0 "
    "analysis.carrier_passages=32",
    matched=tuple(_matched(160, 128)),
    once=("lstm_long",),
    reading="provo",
)

# WikiText-103 has about 103 million words, and five times as many characters.
_LARGE = "probes.steps=null probes.words=null trainer.precision=auto trainer.limit_val_batches=1.0"
_LARGE_WORDS = f"{_LARGE} data.vocab_size=50000 trainer.validate_every=null"
_PAPERS = f"{_LARGE_WORDS} model.hidden_size=650 trainer.batch_size=128"
_CLASSIC = f"{_PAPERS} model.tied=false trainer.max_steps=230000"  # ten epochs
_GPU_MODELS = _matched(
    650, 512, f"{_LARGE_WORDS} trainer.batch_size=64 trainer.max_steps=38000"
) | {
    "lstm": f"{_WORDS} {_CLASSIC}",
    "gru": f"{_GRU} {_CLASSIC}",
    "char_lstm": f"{_CHARACTERS} {_LARGE} model.hidden_size=1024 model.num_layers=3 "
    "model.embedding_size=200 data.vocab_size=63 data.spaces=none optimizer.learning_rate=0.0015 "
    "trainer.batch_size=128 trainer.max_steps=100000",
    "lstm_long": f"experiment=study_long {_PAPERS} optimizer.learning_rate=0.0015 "
    "trainer.max_steps=460000",
}

_FAST = "optimizer=fast trainer.max_steps=2000 trainer.validate_every=2000"
STUDIES: dict[StudyName, Study] = {
    "architectures": _ARCHITECTURES,
    "gpu": replace(
        _ARCHITECTURES,
        models=_GPU_MODELS,
        analysis="analysis=study_memory analysis.random_contexts=30 analysis.effect_budget=100 "
        "analysis.context_passages=96 analysis.carrier_passages=1000",
        pretrained_analysis=f"{_ARCHITECTURES.pretrained_analysis} analysis.trials=100 "
        "analysis.random_contexts=30 analysis.window_passages=256 analysis.carrier_passages=256",
    ),
    "full": Study(
        {
            "lstm": _WORDS,
            "gru": _GRU,
            "lstm_fast": f"{_WORDS} optimizer=fast trainer.validate_every=1500",
            "char_lstm": _CHARACTERS,
        },
        "analysis=study_series",
        pretrained=_PRETRAINED,
    ),
    "quick": Study(
        {"lstm": "experiment=study_quick"},
        "analysis=study_series analysis.trials=50 analysis.passages=40 "
        "analysis.context_passages=48",
    ),
    "recipes": Study(
        {
            "lstm_classic": "experiment=study_word",
            "lstm_fast": f"experiment=study_word {_FAST}",
            "gru_fast": f"experiment=study_word model=word_gru {_FAST}",
            "char_lstm_fast": "experiment=study_char",
        },
        "analysis=study",
        every_snapshot=False,
        # The classic recipe, with each of the fast one's three main parts.
        variants={
            "classic_adamw": "experiment=study_recipe optimizer.algorithm=adamw",
            "classic_unigram": "experiment=study_recipe optimizer.decoder_bias=unigram",
            "classic_sampled": "experiment=study_recipe optimizer.loss=sampled",
        },
    ),
}
