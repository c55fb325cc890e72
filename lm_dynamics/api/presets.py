"""Where conf/ is, and its analysis presets for those who do without Hydra."""

from pathlib import Path
from typing import Any

import yaml

from lm_dynamics.errors import SettingError

_PACKAGE = Path(__file__).parent.parent
# A wheel carries it inside the package; a checkout has it beside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def analysis_preset(name: str) -> dict[str, Any]:
    """What `analysis=NAME` sets."""
    files = {path.stem: path for path in sorted((CONF / "analysis").glob("*.yaml"))}
    if name not in files:
        raise SettingError(f"there is no preset {name!r}.\nChoose from: {', '.join(files)}.")
    return yaml.safe_load(files[name].read_bytes()) or {}
