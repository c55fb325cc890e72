"""A methods paragraph for a paper, filled in from one folder's settings, with its references."""

from collections.abc import Iterator
from typing import Any

from lm_dynamics.report.layers import site_name
from lm_dynamics.report.wording import (
    ablated_name,
    count,
    counted,
    known,
    listed,
    number,
    tagger_name,
)
from lm_dynamics.store import outputs
from lm_dynamics.store.metrics import READOUT
from lm_dynamics.store.results import Results

# Each is cited in the paragraph as (KEY).
_REFERENCES = {
    "Chien et al., 2021": "Chien, Zhang and Honey (2021). Mapping the Timescale Organization of "
    "Neural Language Models. arXiv:2012.06717.",
    "Hewitt & Liang, 2019": "Hewitt and Liang (2019). Designing and Interpreting Probes with "
    "Control Tasks. arXiv:1909.03368.",
    "Karpathy et al., 2015": "Karpathy, Johnson and Fei-Fei (2015). Visualizing and Understanding "
    "Recurrent Networks. arXiv:1506.02078.",
    "Khandelwal et al., 2018": "Khandelwal, He, Qi and Jurafsky (2018). Sharp Nearby, Fuzzy Far "
    "Away: How Neural Language Models Use Context. arXiv:1805.04623.",
    "Kornblith et al., 2019": "Kornblith, Norouzi, Lee and Hinton (2019). Similarity of Neural "
    "Network Representations Revisited. arXiv:1905.00414.",
    "Lakretz et al., 2019": "Lakretz, Kruszewski, Desbordes, Hupkes, Dehaene and Baroni (2019). "
    "The Emergence of Number and Syntax Units in LSTM Language Models. arXiv:1903.07435.",
    "Linzen et al., 2016": "Linzen, Dupoux and Goldberg (2016). Assessing the Ability of LSTMs to "
    "Learn Syntax-Sensitive Dependencies. TACL 4, 521–535.",
    "Morcos et al., 2018": "Morcos, Raghu and Bengio (2018). Insights on Representational "
    "Similarity in Neural Networks with Canonical Correlation. arXiv:1806.05759.",
    "Raghu et al., 2017": "Raghu, Gilmer, Yosinski and Sohl-Dickstein (2017). SVCCA: Singular "
    "Vector Canonical Correlation Analysis for Deep Learning Dynamics and Interpretability. "
    "arXiv:1706.05806.",
    "Saphra & Lopez, 2018": "Saphra and Lopez (2018). Language Models Learn POS First.",
}
_ALGORITHMS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


def methods(results: Results) -> str:
    """It describes only what the folder's tables show to have been done."""
    maps = (_timescales, _connectivity, _ablation)
    parts = (_model, _probes, *maps, _pairs, _features, _context, _software)
    return " ".join(sentence for part in parts for sentence in part(results))


def references(paragraph: str) -> list[str]:
    return [reference for key, reference in _REFERENCES.items() if f"({key})" in paragraph]


def _setting(results: Results, group: str, name: str) -> Any:
    return (results.config.get(group) or {}).get(name)


def _model(results: Results) -> Iterator[str]:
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


def _probes(results: Results) -> Iterator[str]:
    if types := results.fact("probes", "concentration", "types"):
        vectors = "gradients and " * bool(results.metric_layers("gradient_concentration"))
        yield (
            f"We measured the concentration (L2 norm over L1 norm) of {vectors}activations for "
            f"{count(types)} word types, and its rank correlation with word frequency "
            "(Saphra & Lopez, 2018)."
        )
    if taggers := results.metric_groups("svcca"):
        rank = _setting(results, "probes", "rank")
        yield (
            f"On {count(results.fact('probes', 'words'))} held-out words, we compared each layer "
            f"with LSTM taggers for {listed(map(tagger_name, taggers))} (Saphra & Lopez, 2018) by "
            "SVCCA (Raghu et al., 2017), PWCCA (Morcos et al., 2018), linear CKA "
            f"(Kornblith et al., 2019) and CCA over {rank or 'a fixed number of'} directions, with "
            "untrained taggers and misaligned passages as controls."
        )
    if labels := results.metric_groups(READOUT):
        yield (
            f"Ridge read-outs of {listed(map(tagger_name, labels))} were scored on held-out "
            "passages, beside the commonest label and labels permuted by word type "
            f"(Hewitt & Liang, 2019){', or for topic by passage' * ('topic' in labels)}. A label "
            "counted as learned if its read-out led step 0 and both controls by two points and "
            "two standard errors, and gained two points more than that of permuted labels."
        )
    if (taggers or labels) and (source := results.fact("probes", "pos_source")):
        yield f"POS labels came from {source}."


def _timescales(results: Results) -> Iterator[str]:
    if not (window := results.fact("window")):
        return
    trials, unit = results.fact("trials"), results.token_name
    yield (
        f"We mapped the timescales of each layer's {site_name(results)} (Chien et al., 2021) on "
        f"{counted(trials['count'], 'trial')} of the {results.fact('condition')} condition. In "
        f"each, the same {window[1] + 1} {unit} were read after the true context and after "
        f"{counted(trials['random_contexts'], 'random one')}. A logistic curve was fitted to each "
        "unit's mean absolute difference in z-scores; its half-time is where the fit has fallen "
        f"halfway, and a unit is long from {results.fact('long_from')} {unit} on"
        + ", or if it is too slow to fit"
        * (_setting(results, "analysis", "count_slower_than_window") is not False)
        + ". A unit's area is its mean difference in the shared text over that in the context."
    )
    yield "Units that were constant on the text were left out of every share and null distribution."
    if _setting(results, "analysis", "find_counters"):
        yield (
            "Long units were checked on contexts of equal length, and those that lost over half of "
            "their lasting difference were classed as counters, and not as long."
        )
    if resamples := results.fact("resamples"):
        yield f"Intervals come from {count(resamples)} resamples of the trials."
    if "untrained" in results.fact("conditions"):
        yield "An untrained model of the same shape was the control."


def _connectivity(results: Results) -> Iterator[str]:
    if (found := results.fact("connectivity")) and results.is_recurrent:
        yield (
            f"A recurrent weight of layer {found['layer']} counted as a strong projection beyond "
            f"|z| = {found['z']:g}{', which was chosen from the data' * found['z_chosen']}, and "
            "the main k-core of the largest weights as controllers if its k beat that of "
            f"{len(found['core']['null_k'])} shuffles at p ≤ 0.05."
        )
        if found["integrator_test"]:
            yield (
                "The slowest other units, unless short, counted as integrators if a permutation "
                "test put their outgoing weights nearer the layer's mean than random units'."
            )


def _ablation(results: Results) -> Iterator[str]:
    if not (found := results.fact("ablation")) or (rows := results.rows(outputs.ABLATION)).empty:
        return
    groups = listed(f"the {ablated_name(group)}" for group in rows["group"].unique())
    fresh = ", beside a fresh random group for each passage" * any(rows["random_delta_p"].notna())
    yield (
        f"We held {groups} {_held(found)} on {counted(found['passages'], 'passage')} of "
        f"{count(found['passage_tokens'])} tokens, and took the change in the true token's "
        f"probability{fresh} (Chien et al., 2021)."
    )
    share, is_named = _setting(results, "analysis", "scored_share") or 1, rows["group"] == "named"
    if share < 1 and not is_named.all():
        yield (
            f"Every sentence-final token was scored, and a seeded {100 * share:g}% of the others"
            f"{' (all, for the named units)' * any(is_named)}."
        )
    controls = [
        f"{'up to ' * (rows[column].nunique() > 1)}{counted(int(most), noun)} {kind}"
        for column, noun, kind in (
            ("fixed_groups", "fixed random group", "of its size"),
            ("matched_groups", "group", "matched on outgoing weight norm"),
        )
        if column in rows and known(most := rows[column].max()) and most
    ]
    if controls:
        passages = counted(found.get("ranking_passages", rows["matched_passages"].max()), "passage")
        yield (
            f"On {passages} of {count(found.get('ranking_tokens', found['passage_tokens']))} "
            f"tokens, each group's harm was ranked among {', and among '.join(controls)} "
            "(one-sided, at p ≤ 0.05, uncorrected). A group was said to matter only if it also did "
            "harm over all passages, in a layer that improved the model's predictions."
        )


def _held(about: dict[str, Any]) -> str:
    return "at the mean" if about.get("held_at") == "mean" else "at zero"


def _pairs(results: Results) -> Iterator[str]:
    if pairs := results.fact("pairs") or results.fact("probes", "pairs"):
        kind = "built-in agreement pair" if pairs.get("built_in") else "minimal pair"
        yield (
            f"We scored {counted(pairs['pairs'], kind)}, each as right if its good sentence was "
            "the likelier (Linzen et al., 2016). The control was what the model's own preference "
            "between the differing words scores without their context. A task counted as above it "
            "if it led by five points and by a one-sided test at 2.5%, corrected for the number of "
            "tasks, whose standard error allows for pairs that share words."
        )
    if about := results.fact("effects"):
        drop = _setting(results, "analysis", "effect_drop")
        yield (
            f"Each of {counted(about['swept_units'], 'unit')} was held {_held(about)} alone on "
            f"{counted(about['pairs'], 'pair')} (Lakretz et al., 2019). Where the intact model "
            "beat chance and its control, a unit was chosen on half of the pairs if it was an "
            "outlier in its layer"
            f"{f' and cost {100 * drop:g} points of accuracy' if drop else ''}, and confirmed on "
            "the other half by McNemar's exact test with Holm's correction, if its effect on the "
            "margins was more than a shift of that preference."
        )
    if len(results.rows(outputs.UNIT_PATCHES)):
        yield (
            "Confirmed units were patched, one word at a time, from sentences that call for the "
            "other answer, with unconfirmed units as the control."
        )


def _features(results: Results) -> Iterator[str]:
    if not (about := results.fact("features")):
        return
    sources = about["measured_on"]
    yield (
        f"On {counted(about['passages'], 'passage')}, each unit was scored against "
        f"{counted(len(sources), 'feature')} by AUC or rank correlation (Karpathy et al., 2015). "
        "It was selective if the 95% interval of its score lay above what units of an untrained "
        "model of the same shape reach, and above every unit's score with the labels shifted "
        "circularly by whole passages, which keeps the chance of any false positive in a snapshot "
        "to at most "
        f"{number(about['false_positive_rate'], '.1%')}."
    )
    if any(name.startswith("pos=") and text == "the text" for name, text in sources.items()):
        yield "Parts of speech among the features were model-labelled, by HanTa."


def _context(results: Results) -> Iterator[str]:
    if distances := results.distinct(outputs.CONTEXT, "distance"):
        ways = listed(results.distinct(outputs.CONTEXT, "manipulation")).replace(" and ", " or ")
        passages = results.fact("context", "passages")
        yield (
            f"{f'On {count(passages)} passages, we' if passages else 'We'} took the rise in loss "
            f"when the context beyond {count(min(distances))} to {count(max(distances))} "
            f"{results.token_name} was {ways} (Khandelwal et al., 2018). The effective context is "
            "the distance, interpolated between these, beyond which cutting raised perplexity by "
            "under 1%. That cost was held to the upper bound of the cost of replacing, so that "
            "settling from a zero state did not count."
        )


def _software(results: Results) -> Iterator[str]:
    versions = results.fact("versions") or {}
    names = {"lm-dynamics": "lm-dynamics", "torch": "PyTorch"}
    if used := [f"{name} {versions[key]}" for key, name in names.items() if key in versions]:
        yield f"We used {listed(used)}."
