"""The folder of an analysis: writing it, keeping an interrupted one, and resuming that."""

import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zlib import crc32

from lm_dynamics.analysis import journal as journals
from lm_dynamics.analysis.journal import Journal
from lm_dynamics.api.settings import AnalyzeSettings
from lm_dynamics.api.training_settings import inherited
from lm_dynamics.errors import SettingError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import checksum_of_weights
from lm_dynamics.store.cache import fingerprint
from lm_dynamics.store.folders import FolderLock, new_folder, refuse_if_used
from lm_dynamics.store.tables import Tables, flattened, plain, read_tables, write_tables
from lm_dynamics.text.documents import Document
from lm_dynamics.training.signals import StopRequest

_UNFINISHED = "unfinished"
_NOT_KEPT = {"out", "resume", "logger"}
_MAY_CHANGE = {*_NOT_KEPT, "accelerator"}
INTERRUPTED = (
    "This analysis was interrupted, and holds only the stages that had finished. "
    "resume=true does the rest."
)


class AnalysisFolder:
    """It is written only at the end or on an interruption, so that an error leaves nothing."""

    def __init__(self, settings: AnalyzeSettings) -> None:
        self.path = Path(settings.out).expanduser() if settings.out else None
        self.settings, self.journal, self._is_ours = settings, Journal(), False
        if self.path is None:
            if settings.resume:
                raise SettingError("resume=true needs the folder to go on in.\nAdd out=FOLDER.")
        elif settings.resume and (self.path / _UNFINISHED / journals.FILE).is_file():
            self.journal, self._is_ours = Journal.read(self.path / _UNFINISHED), True
            self.settings = _resumed(settings, self.journal.about["settings"], self.path)
        elif (self.path / _UNFINISHED).is_dir() and not settings.resume:
            refuse_if_used(self.path, ", or finish that analysis with resume=true")
        else:
            refuse_if_used(self.path, ". It holds no interrupted analysis" * settings.resume)
        asked = self.settings.model_dump(mode="json", exclude_unset=True, exclude=_NOT_KEPT)
        self.journal.about["settings"] = asked
        self._entries_at_start = len(self.journal.entries)

    @property
    def is_behind(self) -> bool:
        """Whether a stage has finished that the folder does not hold."""
        return len(self.journal.entries) > self._entries_at_start

    def expect(self, name: str, found: object) -> None:
        """Record something that the results depend on, or check it against the first attempt."""
        inputs, digest = self.journal.about.setdefault("inputs", {}), fingerprint(plain(found))
        if inputs.setdefault(name, digest) != digest:
            raise SettingError(
                f"the {name} is not the one that the analysis in {self.path} began with.\n"
                "Restore it, or start afresh in another out=."
            )

    def write(self, tables: Tables, is_finished: bool = True) -> Path:
        """With the report. Without an `out`, into a new folder."""
        from lm_dynamics.report.writing import draw_report

        self.path = self.path or new_folder("analysis")
        lock = FolderLock(self.path, reuse=self._is_ours)
        self._is_ours = True
        try:
            if is_finished:
                write_tables(self.path, tables)
            else:
                with StopRequest():  # a second Ctrl-C must not lose the work
                    self.journal.write(self.path / _UNFINISHED)
                    write_tables(self.path, tables)
            draw_report(read_tables(self.path), self.path)
            if is_finished:
                shutil.rmtree(self.path / _UNFINISHED, ignore_errors=True)
        finally:
            lock.release()
        return self.path

    def how_to_resume(self) -> str:
        out = shlex.quote(str(self.path))
        return f"The finished stages are in {self.path}.\nTo go on, run with out={out} resume=true"


def _resumed(given: AnalyzeSettings, asked: dict[str, Any], folder: Path) -> AnalyzeSettings:
    """The first attempt's settings. Any that are given again must be the same."""
    first = type(given)(**asked | given.model_dump(include=_MAY_CHANGE, exclude_unset=True))
    stored, again = first.model_dump(mode="json"), given.model_dump(mode="json", exclude_unset=True)
    inherited(stored, again)  # which refuses to run code that only the folder names
    before = flattened(stored)
    for name, value in flattened(again).items():
        if value not in ({}, before.get(name)):
            raise SettingError(
                f"the analysis in {folder} began with {name}={before.get(name)}, not {value}.\n"
                "Leave that setting out, or start afresh in another out=."
            )
    return first


def checksum_of_model(model: LanguageModel) -> int:
    words = crc32(" ".join(model.vocabulary.tokens).encode("utf-8", "replace"))
    return checksum_of_weights(model.network, words)


def checksum_of_text(documents: Iterable[Document]) -> int:
    words = (" ".join(sentence.words) for each in documents for sentence in each.sentences)
    return crc32("\n".join(words).encode("utf-8", "replace"))
