"""The commands that ask a trained model for text, a text's perplexity or its words' surprisal."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeInt

from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.cli.jobs import Command
from lm_dynamics.core.errors import DataError, SettingError, collected_warnings
from lm_dynamics.core.settings import Settings, Several
from lm_dynamics.models.settings import Sampling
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


class SurprisalSettings(_ModelSettings):
    text: str | None = None
    """A text with a sentence on each line, a CSV, TSV or JSON Lines file, or a sentence itself."""
    column: str | None = None
    """The heading of a table's text. By default `sentence` or `text`, or with `group`, `word`."""
    group: str | tuple[str, ...] = ()
    """For a table with a word to a row: the column, or columns, whose value a text's rows share."""
    steps: Literal["all"] | Annotated[tuple[NonNegativeInt, ...], Several] = ()
    """Of a run or a series: score `all` snapshots, or those of these steps. It adds `step`."""
    boundary: bool = True
    """Whether a subword model's surprisal includes that the word ends. If not, a plain sum."""
    encoding: str | None = None
    """The file's encoding, if it is detected wrongly."""
    silenced: dict[int, tuple[int, ...]] = Field(default_factory=dict)
    """Units whose output is held at 0, by layer: `{1: [3, 17]}`."""
    site: str | None = None
    """What `silenced` counts: `head`, `mlp`, or by default the units of each layer's output."""
    out: str | None = None
    """A new CSV file for the table. By default, it is printed."""


def _named(settings: _ModelSettings) -> str:
    if settings.checkpoint is None:
        raise SettingError("no model was named.\nAdd checkpoint=PATH.")
    return settings.checkpoint


def _opened(settings: _ModelSettings, snapshot: Path | None = None) -> "LanguageModel":
    source = snapshot or _named(settings)
    from lm_dynamics.checkpoints.loading import load
    from lm_dynamics.models.arithmetic import choose_device

    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text may have any character
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    overrides = settings.load.model_dump(exclude_defaults=True)
    model = load(source, settings.vocab, **overrides)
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


def _snapshots(settings: SurprisalSettings) -> dict[int, Path]:
    from lm_dynamics.checkpoints.series import find_series

    paths = {snapshot.step: snapshot.path for snapshot in find_series(_named(settings))}
    if len(paths) < 2:
        raise SettingError(
            f"steps= needs a series, and {settings.checkpoint} is one checkpoint.\n"
            "Name a run's folder, or a folder or glob of snapshots. Or leave out steps=."
        )
    if settings.steps == "all":
        return paths
    if absent := [step for step in settings.steps if step not in paths]:
        raise SettingError(
            f"{settings.checkpoint} has no snapshot of step {absent[0]}.\n"
            f"Choose from: {', '.join(map(str, paths))}. Or use steps=all."
        )
    return {step: path for step, path in paths.items() if step in settings.steps}


def _surprisal(settings: SurprisalSettings, _command: str) -> None:
    if settings.text is None:
        raise SettingError("no text was named.\nAdd text=FILE.")
    import pandas as pd

    from lm_dynamics.core.folders import atomic_write
    from lm_dynamics.core.progress import with_progress
    from lm_dynamics.core.tables import write_csv
    from lm_dynamics.models.prediction import names_a_path
    from lm_dynamics.text.items import Items, read_items

    out = Path(settings.out).expanduser() if settings.out else None
    if out and out.exists():
        raise SettingError(f"{out} exists already.\nName a new file: out=FILE.csv")
    items = Items([settings.text], pd.DataFrame(index=[0]))
    group = [settings.group] if isinstance(settings.group, str) else settings.group
    if settings.column or group or names_a_path(settings.text):
        items = read_items(settings.text, settings.column, settings.encoding, group)
    if not any(map(str.strip, items.sentences)):
        raise DataError(f"{settings.text!r} holds no sentence.\nName a text that does.")

    def scored(snapshot: Path | None = None) -> pd.DataFrame:
        how = settings.model_dump(include={"silenced", "boundary", "site"})
        return items.beside(_opened(settings, snapshot).surprisal(items.sentences, **how))

    if settings.steps:
        paths = _snapshots(settings)
        with collected_warnings():  # so that each is given once
            tables = list(map(scored, with_progress(paths.values(), len(paths), "Snapshots")))
        table = pd.concat(tables, ignore_index=True).rename(columns={"step": "step_given"})
        table.insert(0, "step", pd.Index(paths).repeat(len(tables[0])))
    else:
        table = scored()
    if out is None:
        write_csv(table, sys.stdout)
        return
    with atomic_write(out) as temporary:
        write_csv(table, temporary)
    steps = table["step"].nunique() if settings.steps else 1
    words, unknown = len(table) // steps, table["unknown"].sum() // steps
    at_steps = f" at {steps} steps" * (steps > 1)
    print(f"Surprisal of {words:,} words{at_steps}, of which {unknown:,} unknown: {out}")


GENERATE = Command("generate", GenerateSettings, _generate)
PERPLEXITY = Command("perplexity", PerplexitySettings, _perplexity)
SURPRISAL = Command("surprisal", SurprisalSettings, _surprisal)
