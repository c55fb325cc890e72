"""The studies that replicate.py can run: their models, and how each is analysed."""

from dataclasses import dataclass, field
from typing import Literal

StudyName = Literal["full", "quick", "recipes"]


@dataclass(frozen=True)
class Study:
    models: dict[str, str]
    """By name, overrides of train.py."""
    analysis: str
    """Overrides of analyze.py."""
    every_snapshot: bool = True
    """Whether the whole run is analysed, or only its best checkpoint."""
    variants: dict[str, str] = field(default_factory=dict)
    pretrained: dict[str, str] = field(default_factory=dict)


_FAST = "optimizer=fast trainer.max_steps=2000 trainer.validate_every=2000"
STUDIES: dict[StudyName, Study] = {
    "full": Study(
        {
            "lstm": "experiment=study_full_word",
            "gru": "experiment=study_full_word model=word_gru",
            "lstm_fast": "experiment=study_full_word optimizer=fast trainer.validate_every=1500",
            "char_lstm": "experiment=study_full_char",
        },
        "analysis=study_series",
        pretrained={
            "pythia-14m": "hf:EleutherAI/pythia-14m",
            "pythia-70m": "hf:EleutherAI/pythia-70m",
            "distilgpt2": "hf:distilbert/distilgpt2",
        },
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
