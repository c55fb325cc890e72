"""The files that every folder has, and those of training and its probes."""

from lm_dynamics.core.columns import CONTROL_NAME, STEP, TOKENS, interval
from lm_dynamics.core.schema import Column, Table

SUMMARY = Table("summary.json", "The headline numbers, the warnings, and where they came from.")
CONFIG = Table("config.yaml", "Every setting, with those that were left open filled in.")

METRICS = Table(
    "metrics.csv",
    "Every number that was measured over training, one to a row.",
    [
        STEP,
        TOKENS,
        Column("metric", str, "what was measured"),
        Column("layer", int, "-1 for the embedding; empty where no layer is meant"),
        Column("group", str, "a tagger or a word class, if the metric has groups"),
        CONTROL_NAME,
        Column("value", float, "the number"),
    ],
)
TRAINING_FAMILIES = {
    "training": ("train_loss", "learning_rate", "rate_cut", "phase"),
    "validation": (
        "valid_perplexity",
        "valid_bits_per_character",
        "valid_bits_per_byte",
        "init_corpus_perplexity",
        "init_corpus_bits_per_character",
    ),
}
"""The metrics that training itself records."""
SAMPLES = Table(
    "samples.jsonl",
    "Text drawn from an early, a middle and the last snapshot of a finished run.",
    [
        STEP,
        Column("seed", int, "the seed with which that snapshot's `generate` gives this text"),
        Column("prompt", str, "the text that it was given; empty if it began a paragraph itself"),
        Column("text", str, "the prompt, and the tokens that were drawn at temperature 1"),
    ],
)
WORDS = Table(
    "probes/words.jsonl",
    "Concentration and surprisal for each probed step and word type. A model without a decoder has only the concentration of activations.",
    [
        STEP,
        Column("word", str, "the type, lower-cased if the model is"),
        Column("frequency", int, "its count in the training text"),
        Column("tag", str, "its commonest Universal tag, or empty"),
        Column("word_class", str, "`open`, `closed` or empty"),
        Column("length", int, "its number of characters; for a subword model, of tokens"),
        Column("occurrences", int, "how many occurrences were measured"),
        Column(
            "gradient_concentration",
            float,
            "the mean over the steps that predict the word",
            optional=True,
        ),
        Column(
            "input_gradient_concentration",
            float,
            "the mean over the steps that read it",
            optional=True,
        ),
        Column("decoder_row_concentration", float, "of its row of the decoder", optional=True),
        Column(
            "surprisal",
            float,
            "in bits, summed over its tokens: the mean over its occurrences",
            optional=True,
        ),
        Column("chance", float, "the same, if each token is a uniform guess", optional=True),
        Column(
            "activation_concentration",
            float,
            "of the layer's output: the mean over the steps that read the word",
            by_layer=True,
        ),
    ],
)
FINDINGS = Table(
    "findings.csv",
    "Every finding of the report, with the numbers that its sentence is made from.",
    [
        Column("analysis", str, "the analysis that found it"),
        Column("question", str, "what it answers"),
        Column("measure", str, "a short name for what `value` is"),
        Column("step", int, "the training step that it dates something to, if it does"),
        Column("value", float, "its main number"),
        *interval("value", "ci_"),
        Column("control", float, "what the control gives"),
        Column("sample", float, "how many trials, pairs, words or units the number rests on"),
        Column(
            "clear",
            bool,
            "whether it says that the model has learned something, having beaten its control; false for a mere description",
        ),
        Column("sentence", str, "as the report has it"),
    ],
)
CUSTOM_SECTIONS = Table(
    "custom_sections.jsonl",
    "A line for each section of your own analyses, with its findings and pictures, so that the report can be drawn again without running your code.",
)
COMMON_TABLES = [SUMMARY, CONFIG, METRICS, FINDINGS, SAMPLES, WORDS, CUSTOM_SECTIONS]
