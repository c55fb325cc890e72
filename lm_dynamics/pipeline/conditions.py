"""The trials of each condition that an analysis asks for."""

from dataclasses import dataclass

from lm_dynamics.core.errors import warn
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.pipeline.cuts import cut_stimuli, cut_text
from lm_dynamics.pipeline.passages import Text
from lm_dynamics.pipeline.plan import Plan
from lm_dynamics.pipeline.trials import Selector, TooFewTrialsError, Trial, TrialSet
from lm_dynamics.text.stimuli import read_stimuli

SECOND_TEXT = "second_text"


@dataclass(frozen=True)
class Conditions:
    name: str  # of the main condition
    main: TrialSet
    others: list[tuple[Text, dict[str, list[Trial]]]]  # by text, then by name


def choose_conditions(
    model: LanguageModel, text: Text, second: Text | None, plan: Plan, encoding: str | None
) -> Conditions:
    settings, selector = plan.settings, Selector(model, plan, text.warmup)
    stimuli = None if settings.stimuli is None else _stimuli(selector, settings.stimuli, encoding)
    name, main = _main(selector, text, stimuli)
    further = _further(selector, text, name, main, settings.trials, "the text")
    if stimuli is not None and name != "stimuli":
        further["stimuli"] = stimuli.trials
    others = [(text, further)]
    if second is not None:
        count, where = settings.compare_trials or settings.trials, "the second text"
        cut = "conjunction" if name == "stimuli" else name
        again = _select(selector, second, cut, count, where)
        further = _further(selector, second, cut, again, count, where)
        named = {f"{SECOND_TEXT}_{each}": trials for each, trials in further.items()}
        others.append((second, {SECOND_TEXT: again.trials, **named}))
    return Conditions(name, main, others)


def shuffled_trials(trials: list[Trial], plan: Plan) -> list[Trial]:
    """The same trials, with permutations of the true context in place of other contexts."""
    rng, count = plan.rng("shuffled"), plan.random_contexts
    return [
        t._replace(
            random_contexts=tuple(tuple(rng.permutation(t.context).tolist()) for _ in range(count))
        )
        for t in trials
    ]


def _stimuli(selector: Selector, path: str, encoding: str | None) -> TrialSet:
    stimuli = read_stimuli(path, encoding)
    chosen = selector.select(cut_stimuli(stimuli, selector.model.tokenizer), None, path)
    selector.plan.expect("set of stimuli", chosen.trials)
    if len(chosen.trials) < len(stimuli):
        counts = "; ".join(f"{step.left} {step.description}" for step in chosen.filters)
        warn(f"{len(stimuli) - len(chosen.trials)} of the pairs in {path} were left out: {counts}.")
    unknown, tokens = chosen.count_unknown(selector.model)
    if unknown:
        warn(f"{unknown:,} of the {tokens:,} tokens of the pairs in {path} are read as unknown.")
    return chosen


def _main(selector: Selector, text: Text, stimuli: TrialSet | None) -> tuple[str, TrialSet]:
    settings = selector.plan.settings
    if stimuli is not None and settings.condition == "stimuli":
        return "stimuli", stimuli
    try:
        chosen = _select(selector, text, settings.condition, settings.trials, "the text")
    except TooFewTrialsError:
        if stimuli is None:
            raise
        warn(
            f"The text has too few sentences for the {settings.condition} condition, so your "
            "stimuli are the main condition. To ask for that, set analysis.condition=stimuli."
        )
        return "stimuli", stimuli
    return settings.condition, chosen


def _further(
    selector: Selector, text: Text, condition: str, main: TrialSet, count: int | None, where: str
) -> dict[str, list[Trial]]:
    further: dict[str, list[Trial]] = {}
    for name in selector.plan.settings.conditions:
        if name == "shuffled":
            further[name] = shuffled_trials(main.trials, selector.plan)
        elif name != condition:
            try:
                further[name] = _select(selector, text, name, count, where).trials
            except TooFewTrialsError as error:
                warn(f"A condition was skipped: {error}")
    return further


def _select(
    selector: Selector, text: Text, condition: str, count: int | None, where: str
) -> TrialSet:
    plan = selector.plan
    candidates = cut_text(condition, text.documents, selector.model.tokenizer, plan.settings)
    chosen = selector.select(candidates, count, where)
    if count is not None and len(chosen.trials) < count:
        plan.note(f"Only {len(chosen.trials)} {condition} trials of {count} were found in {where}.")
    if (fewest := min(len(t.random_contexts) for t in chosen.trials)) < plan.random_contexts:
        plan.note(f"The {condition} trials of {where} have as few as {fewest} random contexts.")
    return chosen
