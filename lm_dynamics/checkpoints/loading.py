"""From any checkpoint or module to a model with its vocabulary and tokeniser."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from lm_dynamics.checkpoints import huggingface, native
from lm_dynamics.checkpoints.files import read_model
from lm_dynamics.checkpoints.foreign_rnn.inventory import Inventory, take_inventory
from lm_dynamics.checkpoints.foreign_rnn.keras import keras_structure
from lm_dynamics.checkpoints.foreign_rnn.live import Agreement, compare, decided
from lm_dynamics.checkpoints.foreign_rnn.projects import KERAS, Project, project_of
from lm_dynamics.checkpoints.foreign_rnn.structure import (
    Structure,
    find_structure,
    refuse_nan,
    unexplained,
)
from lm_dynamics.checkpoints.foreign_rnn.vocabulary import (
    VocabularySource,
    check_padding,
    find_conventions,
)
from lm_dynamics.checkpoints.keras_files import KerasFile
from lm_dynamics.checkpoints.series import find_series
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.checkpoints.start_tokens import with_start
from lm_dynamics.core.errors import CheckpointError, SettingError, warn
from lm_dynamics.models.language_model import LanguageModel, Origin

MAX_EXPANSION = 16  # tensors may add up to this many times the file's size, as they can share data
_RECURRENT_NAME = re.compile(r"_hh|rnn|lstm|gru", re.IGNORECASE)


def load(
    source: str | Path | nn.Module | LanguageModel,
    vocab: VocabularySource | None = None,
    **overrides: Any,
) -> LanguageModel:
    """Open a language model, whoever trained it, as a copy on the CPU in eval mode.

    `source` is a checkpoint, a folder or glob of them (the last is opened), a name such as
    "gulordava" or "hf:ORG/NAME", or a live module, which is left untouched. Nothing in a file is
    ever run. `vocab` is a file, a corpus folder, a list, a map or a tokenizer, if the checkpoint
    holds none.
    `overrides` are the `load.` settings, for what cannot be told from the weights.

    >>> lm_dynamics.load("theirs.pt", vocab="vocab.txt")
    LanguageModel(word, ...)
    >>> model = lm_dynamics.load(module, vocab=words)
    >>> model = lm_dynamics.load("hf:EleutherAI/pythia-14m")  # doctest: +SKIP
    """
    settings = LoadSettings(**overrides)
    return with_start(_opened(source, vocab, settings), settings.start_token)


def _opened(
    source: object, vocab: VocabularySource | None, settings: LoadSettings
) -> LanguageModel:
    if isinstance(source, LanguageModel):
        return _as_it_is(replace(source, network=source.network.copy()), vocab, settings)
    if isinstance(source, nn.Module):
        if huggingface.inside(source) is None:
            return _foreign(source, None, vocab, settings)
        with _naming(type(source).__name__):
            return _without_settings(huggingface.from_module(source, vocab), settings)
    if not isinstance(source, str | Path):
        raise CheckpointError(
            f"a {type(source).__name__} cannot be loaded.\nPass a path or an nn.Module."
        )
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (Path's raises for `~$a.pt`)
    if not huggingface.saved_folder(path):
        path = find_series(source)[-1].path
    if saved := path if huggingface.on_hub(path) else huggingface.saved_folder(path):
        return _saved(saved, vocab, settings)
    content, file_size = read_model(path)
    if not native.is_native(content):
        return _foreign(content, path, vocab, settings, file_size)
    model = native.from_content(content, path)
    with _naming(str(path)):
        refuse_nan(model.network.state_dict())
    return _as_it_is(model, vocab, settings)


@contextmanager
def shared_by_two(settings: LoadSettings, compared: bool) -> Iterator[None]:
    """Explain an error that may come from applying one model's `load.` settings to another."""
    try:
        yield
    except (CheckpointError, SettingError) as error:
        if not compared or settings == LoadSettings():
            raise
        raise type(error)(
            f"{error}\nThe load.* settings apply to both checkpoint= and compare=. If the two "
            "models need different ones, load each in Python: "
            "lm_dynamics.analyze(load(FIRST, ...), TEXT, compare=load(SECOND, ...))"
        ) from error


def _saved(source: Path, vocab: VocabularySource | None, settings: LoadSettings) -> LanguageModel:
    """What `save_pretrained` wrote. A recurrent model may have been saved that way too."""
    try:
        return _without_settings(huggingface.from_saved(source, vocab), settings)
    except CheckpointError as error:
        refusal = CheckpointError(f"{source} cannot be loaded: {error}")
        path = huggingface.weights_file(source)
        if path is None or not isinstance(error, huggingface.UnknownArchitectureError):
            raise refusal from error
    content, file_size = read_model(path)
    try:
        return _foreign(content, path, vocab, settings, file_size)
    except CheckpointError:
        if any(map(_RECURRENT_NAME.search, take_inventory(content).tensors)):
            raise
        raise refusal from None


def _without_settings(model: LanguageModel, settings: LoadSettings) -> LanguageModel:
    if unused := _for_foreign_models(settings):
        warn(f"{unused[0]} is for recurrent models, and was not used for the {model.network.kind}.")
    return model


def _as_it_is(
    model: LanguageModel, vocab: VocabularySource | None, settings: LoadSettings
) -> LanguageModel:
    unused = ["vocab="] * (vocab is not None and vocab is not model.vocabulary)
    if unused := unused + _for_foreign_models(settings):
        warn(
            f"{model.origin.path or 'this model'} has its own vocabulary and tokeniser, so these "
            f"were not used for it: {', '.join(unused)}. Leave them out, unless they are meant for "
            "another model."
        )
    return model


def _for_foreign_models(settings: LoadSettings) -> list[str]:
    changed = settings.model_dump(exclude_defaults=True, exclude={"start_token"})
    return [f"load.{name}" for name in changed]


def _foreign(
    content: Any,
    path: Path | None,
    vocab: VocabularySource | None,
    chosen: LoadSettings,
    file_size: int = 0,
) -> LanguageModel:
    name = str(path) if path else type(content).__name__
    with _naming(name):
        if isinstance(content, KerasFile):
            project, settings, structure = KERAS, chosen, keras_structure(content, chosen)
        else:
            project, settings, structure = _from_torch(content, path, chosen, file_size)
        network = structure.network()

    size = structure.architecture.vocabulary_size
    vocabulary, tokenizer = find_conventions(
        name, size, project, settings, source=vocab, content=content, path=path
    )
    if structure.masks_zero:
        check_padding(vocabulary)
    for assumption in structure.assumptions:
        warn(assumption)
    return LanguageModel(network, vocabulary, tokenizer, Origin(path, project.name))


def _from_torch(
    content: Any, path: Path | None, chosen: LoadSettings, file_size: int
) -> tuple[Project, LoadSettings, Structure]:
    inventory = take_inventory(content)
    if path:
        _refuse_expansion(inventory, file_size)
    project = project_of(inventory)
    settings = _merged(project.settings(inventory), chosen)
    if path is None and settings.verify:
        settings = decided(content, settings)
        structure = _confirmed(content, find_structure(inventory, settings), settings)
    else:
        structure = find_structure(inventory, settings)
    if structure.doubts:
        raise unexplained(structure.doubts, structure.architecture)
    return project, settings, structure


def _merged(implied: dict[str, Any], chosen: LoadSettings) -> LoadSettings:
    values = implied | chosen.model_dump(exclude_defaults=True)
    values["ignore"] = (*implied.get("ignore", ()), *chosen.ignore)
    return LoadSettings(**values)


def _confirmed(module: nn.Module, structure: Structure, settings: LoadSettings) -> Structure:
    """Run the module, and drop the doubts and assumptions that its output settles."""
    shape, agreement = structure.architecture, compare(module, settings)
    # `F.linear(h, self.embedding.weight)` is a decoder that leaves no trace in the weights.
    may_be_tied = not shape.decoder and shape.embedding_size == shape.feature_size
    if may_be_tied and settings.decoder is None and agreement is not Agreement.SAME_STATES:
        tied = settings.model_copy(update={"decoder": "tied"})
        tied_agreement = compare(module, tied)
        if tied_agreement is not Agreement.UNKNOWN:
            structure, agreement = find_structure(take_inventory(module), tied), tied_agreement
    if agreement is Agreement.DIFFERENT:
        notes = [*structure.assumptions, *(f"it also has {name}." for name in structure.doubts[:4])]
        raise CheckpointError(
            f"its weights read as a {shape.describe()}, but its forward pass gives other values, "
            "as a residual connection, a scaled embedding or an added activation would.\n"
            + "".join(f"Note that {note}\n" for note in notes)
            + "Only a plain stack can be analysed. If it is one, and the difference lies in how "
            "it was called, pass load.verify=false."
        )
    if agreement is Agreement.UNKNOWN:
        unconfirmed = (
            f"{type(module).__name__} could not be called on a batch of token ids, so its weights "
            f"alone say that it is a {shape.describe()}. Whatever else its forward pass does is "
            "not computed. If it does nothing else, confirm that with load.verify=false."
        )
        return replace(structure, assumptions=[*structure.assumptions, unconfirmed])
    is_whole = agreement is Agreement.SAME or not shape.decoder
    return replace(structure, assumptions=[], doubts=[]) if is_whole else structure


def _refuse_expansion(found: Inventory, file_size: int) -> None:
    claimed = sum(tensor.nbytes for tensor in found.tensors.values())
    if claimed > MAX_EXPANSION * file_size + 2**23:
        raise CheckpointError(
            f"its tensors claim {claimed:,} bytes, far more than the file has.\n"
            "It is damaged: copy or download it again."
        )


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{name} cannot be loaded: {error}") from error
