"""The opening of a methods paragraph: which model it is, and how it was trained."""

from collections.abc import Iterator, Sequence
from typing import Any

from lm_dynamics.core.results import Tables
from lm_dynamics.core.sections import Section
from lm_dynamics.report.wording import count, counted, listed, percent

_ALGORITHMS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
_SOFTWARE = {"lm-dynamics": "lm-dynamics", "torch": "PyTorch", "transformers": "transformers"}
_CORPORA = {
    None: "the sample of English Wikipedia in gensim 4.4's test data",
    "wikitext2": "WikiText-2",
    "wikitext103": "WikiText-103",
    "gulordava": "the English Wikipedia corpus of Gulordava and colleagues",
    "anna_karenina": "Anna Karenina (Project Gutenberg's ebook 1399)",
}
_LEVELS = {"word": "word-level ", "char": "character-level ", "subword": "subword-level "}


def _sentences(results: Tables) -> Iterator[str]:
    about, config = results.about, results.training_config
    shape = f" ({about.architecture})" if about.architecture else ""
    model = f"a {_LEVELS.get(about.level or '', '')}language model{shape}"
    if results.kind == "analysis":
        steps, source = about.snapshots, results.config.get("checkpoint")
        which = f"{source}, " if source else ""
        if steps:
            when = f" at {counted(len(steps), 'snapshot')}, from step {count(steps[0])} to "
            when += f"step {count(steps[-1])},"
        else:
            step = about.checkpoint_step
            when = "" if step is None else f" at step {count(step)}"
        text = results.config.get("text")
        text = _CORPORA.get(text, text) if text else "its held-out text" if config else "a text"
        where = when + f" on {text}" * bool(about.model)
        yield f"We analysed {which}{model}{',' * bool(which and where)}{where.rstrip(',')}."
        model = "it"
    if (optimizer := config.get("optimizer")) and (trainer := config.get("trainer")):
        path, earlier = config["data"].get("path"), config.get("init")
        updates = about.steps or trainer.get("max_steps")
        length = f" for {counted(updates, 'step')}" if updates else ""
        yield (
            f"We trained {model}{f', starting from {earlier},' if earlier else ''} on "
            f"{_CORPORA.get(path, path)}{length}, with "
            f"{_batches(trainer)}, dropout {config['model'].get('dropout')} and seed "
            f"{config['seed']}."
        )
        yield f"It used {_rule(optimizer)}{_schedule(config)}, with {listed(_loss(optimizer))}."
    elif results.kind == "training" and about.architecture:
        yield f"We recorded {model} as a loop of our own trained it."


def _batches(trainer: dict[str, Any]) -> str:
    batches = f"batches of {trainer['batch_size']} sequences of {trainer['sequence_length']} tokens"
    if (gathered := trainer.get("accumulate_grad_batches", 1)) > 1:
        batches += f" ({gathered} to a step)"
    devices = trainer.get("devices", 1)
    devices = len(devices) if isinstance(devices, list) else devices
    if isinstance(devices, int) and (devices := devices * trainer.get("num_nodes", 1)) > 1:
        batches += f" on each of {devices} devices"
    return batches + ", the documents in a seeded order" * bool(trainer.get("shuffle"))


def _rule(optimizer: dict[str, Any]) -> str:
    name = optimizer.get("_target_") or _ALGORITHMS.get(
        optimizer["algorithm"], optimizer["algorithm"]
    )
    if (rate := optimizer.get("learning_rate")) is None:
        return f"{name} at its own default learning rate"
    rule = f"{name} at a learning rate of {rate:g}"
    if (multiple := optimizer.get("embedding_rate", 1)) != 1:
        rule += f" ({rate * multiple:g} for the embedding and the decoder)"
    return rule


def _schedule(config: dict[str, Any]) -> str:
    optimizer = config["optimizer"]
    if scheduler := (config.get("scheduler") or {}).get("_target_"):
        return f", scheduled by {scheduler}"
    if optimizer["schedule"] == "plateau":
        every = config["trainer"].get("validate_every")
        when = f", every {counted(every, 'step')}," if every else ""
        return f", divided by {optimizer['plateau_factor']:g} when validation{when} did not improve"
    if optimizer["schedule"] == "warmup_decay":
        return (
            f", after a warm-up through the first {percent(optimizer['warmup'])} of the steps and "
            f"falling to zero through the last {percent(optimizer['decay'])}"
        )
    return ""


def _loss(optimizer: dict[str, Any]) -> Iterator[str]:
    if optimizer["loss"] == "sampled":
        yield f"a sampled softmax of {count(optimizer['candidates'])} candidates"
    else:
        yield "the full softmax"
    if optimizer.get("decoder_bias") == "unigram":
        yield "the decoder's bias started at the log unigram"
    if decay := optimizer.get("weight_decay"):
        yield f"a weight decay of {decay:g}"
    if clip := optimizer.get("clip"):
        yield f"gradients clipped at {clip:g}"


def software(runs: Sequence[Tables]) -> str:
    used = dict.fromkeys(
        f"{name} {run.about.versions[key]}"
        for key, name in _SOFTWARE.items()
        for run in runs
        if key in run.about.versions and (key != "transformers" or not run.is_recurrent)
    )
    return f"We used {listed(used)}." if used else ""


SECTION = Section("The model", methods=_sentences, kinds=("training", "analysis"))
