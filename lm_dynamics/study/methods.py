"""The settings that a folder's numbers depend on, and the sentences that state them all."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from lm_dynamics.analyses import AnalysisSettings
from lm_dynamics.core.results import Tables
from lm_dynamics.core.settings import flattened
from lm_dynamics.core.summary import provenance
from lm_dynamics.training.settings import TrainSettings

Values = dict[str, Any]
_WITHOUT_EFFECT = {"out", "resume", "logger", "checkpoint", "experiment"}


def used_settings(run: Tables) -> tuple[Values, Values]:
    """Those of the model's training and those of its analysis, by the names that override them."""
    analysed = run.config if run.kind == "analysis" else {}
    trained, own = (
        flattened({key: value for key, value in config.items() if key not in _WITHOUT_EFFECT})
        for config in (run.training_config, analysed)
    )
    own.pop("data.vocab_size", None)  # a model that is analysed brings its vocabulary
    return trained, own


@cache
def _defaults() -> Values:
    groups = TrainSettings().model_dump(mode="json")
    groups |= {"analysis": AnalysisSettings().model_dump(mode="json"), "accelerator": "auto"}
    return flattened(groups | {"seed": None})


def _written(value: Any) -> str:
    compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return value if isinstance(value, str) else compact


def changed_settings(run: Tables) -> Iterator[str]:
    """With the defaults, these sentences give every setting, whatever the others leave out."""
    version = provenance(run.about.kind, None).versions.get("lm-dynamics", "")
    for work, values in zip(("training", "analysis"), used_settings(run), strict=True):
        changed = [
            f"{key}={_written(value)}"
            for key, value in values.items()
            if json.loads(json.dumps(value)) != _defaults().get(key) and value != {}
        ]
        if "loop.architecture" in values:
            yield f"The model was trained in a loop of our own, recorded with {' '.join(changed)}."
        elif values:
            but = f", except {' '.join(changed)}" if changed else ""
            yield (
                f"The {work} had the default settings of lm-dynamics {version}".strip() + f"{but}."
            )
