"""Everything that an analysis reads, gathered first, so that bad input fails at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lm_dynamics.analysis.pairs import cut_stimuli, cut_text
from lm_dynamics.analysis.passages import Ids, Sample, draw_passages, draw_sample
from lm_dynamics.analysis.plan import Plan
from lm_dynamics.analysis.selection import Selector, TooFewTrialsError
from lm_dynamics.analysis.settings import HELD_OUT
from lm_dynamics.analysis.trials import Trial, TrialSet, shuffled_trials
from lm_dynamics.checkpoints.check import MOST_UNKNOWN
from lm_dynamics.errors import DataError, SettingError, warn
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.text.documents import Document
from lm_dynamics.text.encoded import EncodedText, encode
from lm_dynamics.text.reading import read_text
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.text.stimuli import read_stimuli

SECOND_TEXT = "second_text"


@dataclass(frozen=True)
class Comparisons:
    """The conditions besides the main one that are run on one text."""

    sample: Sample
    trials: dict[str, list[Trial]]


@dataclass(frozen=True)
class Material:
    condition: str  # the main one
    main: TrialSet
    sample: Sample
    others: list[Comparisons]
    passages: Ids  # for ablation


def gather(
    model: LanguageModel,
    documents: Sequence[Document],
    plan: Plan,
    data: DataSettings | None,
    held_out: Sequence[Document] | None = None,
) -> Material:
    """`data` says how the files that the settings name are read."""
    settings = plan.settings
    documents, text = _readable(documents, model, "the text")
    sample = draw_sample(text, plan)
    selector = Selector(model, plan, sample.warmup)
    stimuli = _stimuli(selector, data)
    condition, main = _main_condition(selector, documents, stimuli)
    extra = _further_conditions(selector, documents, condition, main, settings.trials)
    if stimuli is not None and condition != "stimuli":
        extra["stimuli"] = stimuli.trials
    others = [Comparisons(sample, extra)]
    if settings.compare_text is not None:
        second = _read(settings.compare_text, model, plan, data, held_out)
        others.append(_second_text(selector, *second, condition))
    if settings.ablation_text is not None:
        _, text = _read(settings.ablation_text, model, plan, data, held_out)
    rng = plan.rng("passages")
    passages = draw_passages(text, settings.passages, settings.passage_tokens, rng)
    return Material(condition, main, sample, others, passages)


def _stimuli(selector: Selector, data: DataSettings | None) -> TrialSet | None:
    if (path := selector.plan.settings.stimuli) is None:
        return None
    stimuli = read_stimuli(path, data.encoding if data else None)
    found = selector.select(cut_stimuli(stimuli, selector.model.tokenizer), None, path)
    if len(found.trials) < len(stimuli):
        counts = "; ".join(f"{step.left} {step.description}" for step in found.filters)
        warn(f"{len(stimuli) - len(found.trials)} of the pairs in {path} were left out: {counts}.")
    fed = [token for trial in found.trials for token in trial.context + trial.shared]
    if unknown := fed.count(selector.model.vocabulary.unknown_id):  # type: ignore[arg-type]
        warn(f"{unknown:,} of the {len(fed):,} tokens of the pairs in {path} are read as unknown.")
    return found


def _main_condition(
    selector: Selector, documents: Sequence[Document], stimuli: TrialSet | None
) -> tuple[str, TrialSet]:
    settings = selector.plan.settings
    if stimuli is not None and settings.condition == "stimuli":
        return "stimuli", stimuli
    try:
        return settings.condition, _select(selector, documents, settings.condition, settings.trials)
    except TooFewTrialsError:
        if stimuli is None:
            raise
    warn(
        f"The text has too few sentences for the {settings.condition} condition, so your stimuli "
        "are the main condition. analysis.condition=stimuli says so outright."
    )
    return "stimuli", stimuli


def _further_conditions(
    selector: Selector,
    documents: Sequence[Document],
    condition: str,
    main: TrialSet,
    count: int | None,
    where: str = "the text",
) -> dict[str, list[Trial]]:
    plan = selector.plan
    found: dict[str, list[Trial]] = {}
    for name in plan.settings.conditions:
        if name == "shuffled":
            found[name] = shuffled_trials(main.trials, plan)
        elif name != condition:
            try:
                found[name] = _select(selector, documents, name, count, where).trials
            except TooFewTrialsError as error:
                warn(f"A condition was skipped: {error}")
    return found


def _second_text(
    selector: Selector, documents: Sequence[Document], text: EncodedText, condition: str
) -> Comparisons:
    plan, where = selector.plan, "the second text"
    count = plan.settings.compare_trials or plan.settings.trials
    condition = "conjunction" if condition == "stimuli" else condition
    main = _select(selector, documents, condition, count, where)
    extra = _further_conditions(selector, documents, condition, main, count, where)
    named = {f"{SECOND_TEXT}_{name}": trials for name, trials in extra.items()}
    sample = replace(draw_sample(text, plan), warmup=selector.warmup)
    return Comparisons(sample, {SECOND_TEXT: main.trials, **named})


def _select(
    selector: Selector,
    documents: Sequence[Document],
    condition: str,
    count: int | None,
    where: str = "the text",
) -> TrialSet:
    plan = selector.plan
    candidates = cut_text(condition, documents, selector.model.tokenizer, plan.settings)
    found = selector.select(candidates, count, where)
    if count is not None and len(found.trials) < count:
        plan.note(f"Only {len(found.trials)} {condition} trials of {count} were found in {where}.")
    if (fewest := min(len(t.random_contexts) for t in found.trials)) < plan.random_contexts:
        plan.note(f"The {condition} trials of {where} have as few as {fewest} random contexts.")
    return found


def _read(
    source: str,
    model: LanguageModel,
    plan: Plan,
    data: DataSettings | None,
    held_out: Sequence[Document] | None,
) -> tuple[Sequence[Document], EncodedText]:
    found = held_out if source == HELD_OUT else read_text(source, model.tokenizer, data)
    if found is None:
        raise SettingError(
            f"this model is not in a run folder of ours, so it has no {HELD_OUT} text.\n"
            f"Add data.path= (its corpus), or name a file; one called {HELD_OUT} as ./{HELD_OUT}."
        )
    documents, text = _readable(found, model, source)
    if unknown := round(text.unknown_rate * len(text.ids)):
        plan.note(f"{unknown:,} of the {len(text.ids):,} tokens of {source} are read as unknown.")
    if text.unknown_rate > MOST_UNKNOWN:
        warn(
            f"The model reads {text.unknown_rate:.0%} of {source} as unknown words, so results on "
            "it say little. Use a text more like the one that it was trained on."
        )
    return documents, text


def _readable(
    documents: Sequence[Document], model: LanguageModel, name: str
) -> tuple[Sequence[Document], EncodedText]:
    documents = model.readable(documents, name)
    text = encode(documents, model.tokenizer, model.vocabulary)
    if len(text.ids) < 2:
        raise DataError(f"{name} has fewer than two tokens.\nUse a longer text.")
    return documents, text
