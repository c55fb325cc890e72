"""A methods paragraph for a paper, filled in from one folder's settings, with its references."""

from collections.abc import Iterator

from lm_dynamics.core.results import Tables
from lm_dynamics.report.wording import counted, listed

_ALGORITHMS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


def model_methods(results: Tables) -> Iterator[str]:
    about = results.about
    model = "a language model" + (f" ({about.architecture})" if about.architecture else "")
    config = results.training_config
    if about.model:
        snapshots = f"{counted(len(about.snapshots), 'snapshot')} of " if about.snapshots else ""
        text = results.config.get("text") or ("its held-out text" if config else "the given text")
        yield f"We analysed {snapshots}{model} on {text}."
        model = "it"
    optimizer, trainer = config.get("optimizer"), config.get("trainer")
    if not optimizer or not trainer:
        return
    if earlier := config.get("init"):
        model += f", starting from {earlier},"
    corpus = f" on {config['data'].get('path') or 'the sample corpus'}"
    length = f" for {counted(about.steps, 'step')}" if about.steps else ""
    batches = f"batches of {trainer['batch_size']} sequences of {trainer['sequence_length']} tokens"
    if (gathered := trainer.get("accumulate_grad_batches", 1)) > 1:
        batches += f" ({gathered} to a step)"
    if trainer.get("shuffle"):
        batches += ", the documents in a seeded order"
    clipped = f"gradients clipped at {clip:g}, " if (clip := optimizer.get("clip")) else ""
    yield (
        f"We trained {model}{corpus}{length} with {batches}, "
        f"{_ALGORITHMS.get(optimizer['algorithm'], optimizer['algorithm'])} at a learning rate of "
        f"{optimizer['learning_rate']:g} (schedule: {optimizer['schedule']}), the "
        f"{optimizer['loss']} softmax, {clipped}dropout {config['model']['dropout']} "
        f"and seed {config['seed']}."
    )


def software(results: Tables) -> Iterator[str]:
    versions = results.about.versions
    names = {"lm-dynamics": "lm-dynamics", "torch": "PyTorch"}
    if used := [f"{name} {versions[key]}" for key, name in names.items() if key in versions]:
        yield f"We used {listed(used)}."
