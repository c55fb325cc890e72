"""The folder of an analysis: writing it, keeping an interrupted one, and resuming that."""

import logging
import shlex
import shutil
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Self
from zlib import crc32

from lm_dynamics.api import reports
from lm_dynamics.api.results import TABLES, Results
from lm_dynamics.api.settings import AnalyzeSettings, inherited
from lm_dynamics.core.cache import fingerprint
from lm_dynamics.core.errors import CheckpointError, DataError, SettingError
from lm_dynamics.core.folders import FolderLock, contents, new_folder, refuse_if_used
from lm_dynamics.core.outputs import CONFIG, SUMMARY
from lm_dynamics.core.settings import flattened
from lm_dynamics.core.tables import (
    Files,
    plain,
    read_about,
    read_stored,
    read_table,
    write_table,
    write_tables,
)
from lm_dynamics.core.upgrade import upgrade_journal
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.models.protocol import checksum_of_weights
from lm_dynamics.pipeline import journal as journals
from lm_dynamics.pipeline.journal import Journal
from lm_dynamics.report.saving import second_process
from lm_dynamics.text.documents import Document
from lm_dynamics.training.signals import StopRequest

log = logging.getLogger(__name__)

_UNFINISHED = "unfinished"
_BEGAN_WITH = ".began-with.json"  # what a finished folder keeps of its journal
_BAD_INPUT = (SettingError, DataError, CheckpointError)
_NOT_KEPT = {"out", "resume", "logger"}
_MAY_CHANGE = {*_NOT_KEPT, "accelerator"}


class AnalysisFolder:
    """Stores each stage's results as they are ready. Bad settings or input leave no folder."""

    def __init__(self, settings: AnalyzeSettings, command: str | None, names_model: bool) -> None:
        """A `command` always writes a folder."""
        self.path = Path(settings.out).expanduser() if settings.out else None
        self.settings, self.journal = settings, Journal({"command": command})
        self.is_written, self.is_finished = bool(command or self.path), False
        self._names_model, self._is_new, self._entries_at_start = names_model, True, 0
        self._lock: FolderLock | None = None
        self._made: list[Path] = []
        self.users_stages: list[str] = []  # the names of those that run a user's own code

    def __enter__(self) -> Self:
        try:
            if self.settings.resume:
                self._resume()
            elif self.path:
                can_resume = (self.path / _UNFINISHED).is_dir()
                refuse_if_used(self.path, ", or finish that analysis with resume=true" * can_resume)
        except BaseException as error:
            self.__exit__(None, error)
            raise
        asked = self.settings.model_dump(mode="json", exclude_unset=True, exclude=_NOT_KEPT)
        self.journal.asked["settings"] = asked
        self.journal.open_folder = self._open_journal if self.is_written else None
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if not self._lock:
            return
        # A fault in a user's code is mended without changing a setting, so the work stays of use.
        may_be_users = self.users_stages and isinstance(error, SettingError | DataError)
        is_bad_input = isinstance(error, _BAD_INPUT) and not may_be_users
        if error and self._is_new and (is_bad_input or not self.journal.entries):
            self._lock.abandon()
            with suppress(OSError):
                if self._made:
                    (self._made[0] / ".lock").unlink(missing_ok=True)
                for folder in self._made:
                    folder.rmdir()
        elif isinstance(error, Exception) and not is_bad_input:
            if may_be_users:  # their code is about to change
                repeated = self.journal.asked | {"repeat": self.users_stages}
                write_table(self._lock.folder / _UNFINISHED / journals.FILE, repeated)
            log.warning("%s", self.how_to_resume())
        self._lock.close()

    def _resume(self) -> None:
        if self.path is None:
            raise SettingError("resume=true needs the folder to go on in.\nAdd out=FOLDER.")
        unfinished = self.path / _UNFINISHED
        if (unfinished / journals.FILE).is_file():
            self._lock, self._is_new = FolderLock(self.path, reuse=True), False
            self.journal = Journal.read(unfinished, TABLES)
            self._entries_at_start = len(self.journal.entries)
            self.settings = _resumed(self.settings, self.journal.asked["settings"], self.path)
        elif (about := read_about(self.path)).kind == "analysis" and about.status != "interrupted":
            self.is_finished = True
            if self._names_model and (self.path / _BEGAN_WITH).is_file():
                began = upgrade_journal(read_table(self.path / _BEGAN_WITH))
                self.journal.inputs = began["inputs"]
                self.settings = _resumed(self.settings, began["settings"], self.path)
            else:
                _refuse_changes(self.settings, read_stored(self.path, CONFIG), self.path)
        elif contents(self.path) == [unfinished] and not contents(unfinished):
            self._lock = FolderLock(self.path, reuse=True)  # killed as it began to write
        else:
            refuse_if_used(self.path, ". It holds no interrupted analysis")

    @property
    def is_behind(self) -> bool:
        """Whether a stage has finished that the folder's tables do not hold."""
        return len(self.journal.entries) > self._entries_at_start

    def expect(self, name: str, value: object) -> None:
        """Record something that the results depend on, or check it against the first attempt."""
        digest = fingerprint(plain(value))
        if self.journal.inputs.setdefault(name, digest) != digest:
            raise SettingError(
                f"the {name} is not the one that the analysis in {self.path} began with.\n"
                "Restore it, or start afresh in another out=."
            )

    def _claim(self) -> Path:
        """Lock `out` or, if there is none, a new folder under runs/."""
        if self._lock is None:
            path = self.path or Path("runs")
            self._made = [each for each in (path, *path.parents) if not each.exists()]
            if self.path is None:
                self.path = new_folder("analysis")
                self._made.insert(0, self.path)
                log.info("Writing to %s", self.path)
            self._lock = FolderLock(self.path)
        return self._lock.folder

    def _open_journal(self) -> Path:
        folder = self._claim() / _UNFINISHED
        if not self.is_behind:
            write_table(folder / journals.FILE, self.journal.asked)
        return folder

    @second_process()
    def write(self, tables: Files, is_finished: bool = True) -> Path:
        """Write the tables and their report."""
        unfinished = self._open_journal()
        folder, self._is_new = unfinished.parent, False
        with nullcontext() if is_finished else StopRequest():  # against a second Ctrl-C
            # The summary comes last, so that no reader takes half of the tables for all.
            write_tables(folder, {k: v for k, v in tables.items() if k != SUMMARY.file})
            write_table(folder / SUMMARY.file, tables[SUMMARY.file])
        reports.draw_report(folder)
        if is_finished:
            write_table(folder / _BEGAN_WITH, self.journal.asked | {"inputs": self.journal.inputs})
            (unfinished / journals.FILE).unlink()
            shutil.rmtree(unfinished, ignore_errors=True)
        return folder

    def stored(self) -> Results:
        log.info("The analysis in %s has already finished", self.path)
        return Results.read(str(self.path))

    def how_to_resume(self) -> str:
        out = shlex.quote(str(self.path))
        return f"The finished stages are in {self.path}.\nTo go on, run with out={out} resume=true"


def _resumed(settings: AnalyzeSettings, asked: dict[str, Any], folder: Path) -> AnalyzeSettings:
    """The first attempt's settings. Any that are given again must be the same."""
    first = type(settings)(**asked | settings.model_dump(include=_MAY_CHANGE, exclude_unset=True))
    stored = first.model_dump(mode="json")
    # This refuses to run code that only the folder names.
    inherited(stored, settings.model_dump(mode="json", exclude_unset=True))
    _refuse_changes(settings, stored, folder)
    return first


def _refuse_changes(settings: AnalyzeSettings, stored: dict[str, Any], folder: Path) -> None:
    before = flattened(stored)
    again = settings.model_dump(mode="json", exclude_unset=True, exclude=_MAY_CHANGE)
    for name, value in flattened(again).items():
        if value not in ({}, before.get(name)):
            raise SettingError(
                f"the analysis in {folder} began with {name}={before.get(name)}, not {value}.\n"
                "Leave that setting out, or start afresh in another out=."
            )


def checksum_of_model(model: LanguageModel) -> int:
    words = crc32(" ".join(model.vocabulary.tokens).encode("utf-8", "replace"))
    return checksum_of_weights(model.network, words)


def checksum_of_text(documents: Iterable[Document]) -> int:
    words = (" ".join(sentence.words) for each in documents for sentence in each.sentences)
    return crc32("\n".join(words).encode("utf-8", "replace"))
