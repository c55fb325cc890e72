"""The commands that ask a trained model for text, or for a text's perplexity."""

from typing import TYPE_CHECKING, Literal

from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.cli.jobs import Command
from lm_dynamics.errors import SettingError
from lm_dynamics.models.settings import Sampling
from lm_dynamics.settings import Settings
from lm_dynamics.text.settings import DataSettings

if TYPE_CHECKING:
    from lm_dynamics.models.language_model import LanguageModel


class _ModelSettings(Settings):
    checkpoint: str | None = None
    """The model, as analyze.py takes it. Of a run's folder, the last snapshot."""
    vocab: str | None = None
    """The vocabulary of a checkpoint that holds none."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA if it is present."""
    load: LoadSettings = LoadSettings()


class GenerateSettings(Sampling, _ModelSettings):
    prompt: str = ""
    """The text to continue."""


class PerplexitySettings(_ModelSettings):
    text: str | None = None
    """The text to score, as `data.path` takes it, or a sentence itself."""
    data: DataSettings = DataSettings()


def _opened(settings: _ModelSettings) -> "LanguageModel":
    if settings.checkpoint is None:
        raise SettingError("no model was named.\nAdd checkpoint=PATH.")
    from lm_dynamics.checkpoints.loading import load
    from lm_dynamics.models.hardware import choose_device

    overrides = settings.load.model_dump(exclude_defaults=True)
    model = load(settings.checkpoint, settings.vocab, **overrides)
    model.network.to(choose_device(settings.accelerator))
    return model


def _generate(settings: GenerateSettings, _command: str) -> None:
    model = _opened(settings)
    print(model.generate(settings.prompt, settings.tokens, settings.temperature, settings.seed))


def _perplexity(settings: PerplexitySettings, _command: str) -> None:
    if settings.text is None:
        raise SettingError("no text was named.\nAdd text=FILE_OR_FOLDER.")
    from lm_dynamics.models.prediction import perplexity

    model = _opened(settings)
    print(f"{perplexity(model.network, model.codec, settings.text, settings.data):.6g}")


GENERATE = Command("generate", GenerateSettings, _generate)
PERPLEXITY = Command("perplexity", PerplexitySettings, _perplexity)
