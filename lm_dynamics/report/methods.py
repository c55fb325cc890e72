"""A methods paragraph for a paper, filled in from one folder's settings, with its references."""

from collections.abc import Iterator

from lm_dynamics.core.results import Tables
from lm_dynamics.report.wording import (
    counted,
    listed,
)

_ALGORITHMS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


def model_methods(results: Tables) -> Iterator[str]:
    architecture = results.fact("architecture") or results.fact("model", "architecture")
    model = "a language model" + (f" ({architecture})" if architecture else "")
    config = results.training_config
    if results.kind == "analysis" and results.fact("model"):
        steps = results.fact("over_training", "steps")
        snapshots = f"{counted(len(steps), 'snapshot')} of " if steps else ""
        text = results.config.get("text") or ("its held-out text" if config else "the given text")
        yield f"We analysed {snapshots}{model} on {text}."
        model = "it"
    optimizer, trainer = config.get("optimizer"), config.get("trainer")
    if not optimizer or not trainer:
        return
    if earlier := config.get("init"):
        model += f", starting from {earlier},"
    corpus = f" on {config['data'].get('path') or 'the sample corpus'}"
    length = f" for {counted(steps, 'step')}" if (steps := results.fact("steps")) else ""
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
    versions = results.fact("versions") or {}
    names = {"lm-dynamics": "lm-dynamics", "torch": "PyTorch"}
    if used := [f"{name} {versions[key]}" for key, name in names.items() if key in versions]:
        yield f"We used {listed(used)}."
