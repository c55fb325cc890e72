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
from lm_dynamics.checkpoints.files import naming, read_model
from lm_dynamics.checkpoints.foreign_rnn.inventory import take_inventory
from lm_dynamics.checkpoints.foreign_rnn.keras import keras_structure
from lm_dynamics.checkpoints.foreign_rnn.live import confirmed_structure
from lm_dynamics.checkpoints.foreign_rnn.projects import Project, project_of
from lm_dynamics.checkpoints.foreign_rnn.structure import find_structure, refuse_nan
from lm_dynamics.checkpoints.foreign_rnn.vocabulary import Matcher, VocabularySource, check_padding
from lm_dynamics.checkpoints.keras_files import KerasFile
from lm_dynamics.checkpoints.pickles import refuse_expansion
from lm_dynamics.checkpoints.series import find_series
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import CheckpointError, SettingError, warn
from lm_dynamics.models.language_model import LanguageModel, Origin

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
    holds none. `overrides` are the `load.` settings, for what cannot be told from the weights.

    >>> lm_dynamics.load("theirs.pt", vocab="vocab.txt")
    LanguageModel(word, ...)
    >>> model = lm_dynamics.load(module, vocab=words)
    >>> model = lm_dynamics.load("hf:EleutherAI/pythia-14m")  # doctest: +SKIP
    """
    settings = LoadSettings(**overrides)
    model = _opened(source, vocab, settings)
    tokenizer = model.tokenizer.starting_with(settings.start_token)
    if tokenizer.start_token is not None and tokenizer.start_token not in model.vocabulary:
        raise (CheckpointError if settings.start_token is None else SettingError)(
            f"the model does not embed the start token {tokenizer.start_token!r}.\nName one as its "
            "vocabulary spells it, or none: load.start_token=TOKEN. Or check vocab=."
        )
    return replace(model, tokenizer=tokenizer)


def _opened(source: object, vocab: Any, settings: LoadSettings) -> LanguageModel:
    if isinstance(source, LanguageModel):
        return _as_it_is(replace(source, network=source.network.copy()), vocab, settings)
    if isinstance(source, nn.Module):
        if huggingface.inside(source) is None:
            return _foreign(source, None, vocab, settings)
        with naming(type(source).__name__):
            return _as_it_is(huggingface.from_module(source, vocab), None, settings)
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
    model, _ = native.opened(content, path)
    with naming(path):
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


def _saved(source: Path, vocab: Any, settings: LoadSettings) -> LanguageModel:
    """What `save_pretrained` wrote. A recurrent model may have been saved that way too."""
    try:
        return _as_it_is(huggingface.from_saved(source, vocab), None, settings)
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


def _as_it_is(model: LanguageModel, vocab: Any, settings: LoadSettings) -> LanguageModel:
    """A model that leaves nothing to be worked out, with a warning for what was passed in vain."""
    unused = ["vocab="] * (vocab is not None and vocab is not model.vocabulary)
    changed = settings.model_dump(exclude_defaults=True, exclude={"start_token"})
    if unused := unused + [f"load.{name}" for name in changed]:
        warn(
            f"{model.origin.path or 'this model'} has its own vocabulary and tokeniser, so these "
            f"were not used for it: {', '.join(unused)}. Leave them out, unless they are meant for "
            "another model."
        )
    return model


def _foreign(
    content: Any, path: Path | None, vocab: Any, settings: LoadSettings, file_size: int = 0
) -> LanguageModel:
    """Someone else's recurrent model: the content of a file, or with no `path` a live module."""
    name = str(path) if path else type(content).__name__
    with naming(name):
        if isinstance(content, KerasFile):
            project, structure = Project("Keras"), keras_structure(content, settings)
        else:
            inventory = take_inventory(content)
            if path:
                refuse_expansion(sum(t.nbytes for t in inventory.tensors.values()), file_size)
            project = project_of(inventory)
            values = project.settings | settings.model_dump(exclude_defaults=True)
            values["ignore"] = (*project.settings.get("ignore", ()), *settings.ignore)
            settings = LoadSettings(**values)
            if path is None and settings.verify:
                structure = confirmed_structure(content, inventory, settings)
            else:
                structure = find_structure(inventory, settings)
            structure.refuse_unexplained(structure.doubts)
        network = structure.network()

    matcher = Matcher(name, structure.architecture.vocabulary_size, project, settings)
    vocabulary, tokenizer = matcher.conventions(vocab, content, path)
    if structure.masks_zero:
        check_padding(vocabulary)
    for assumption in structure.assumptions:
        warn(assumption)
    return LanguageModel(network, vocabulary, tokenizer, Origin(path, project.name))
