"""Judges study/statistics/ into study/*.csv, and the tables and the figure of claims.md."""

import re
import textwrap
from functools import partial
from itertools import pairwise
from pathlib import Path

import pandas as pd

from lm_dynamics.cli.replicate_plan import PLAN
from lm_dynamics.core.tables import read_table, write_tables
from lm_dynamics.measures.statistics import estimate_difference
from lm_dynamics.pipeline.claims import INCONCLUSIVE, NGRAM, NOT_MEASURED, NOT_TESTABLE, jointly
from lm_dynamics.report import look
from lm_dynamics.report.wording import capitalised, figures, known, number
from lm_dynamics.study.designs import STUDIES
from lm_dynamics.study.questions import QUESTIONS
from lm_dynamics.study.report import seeds_needed
from lm_dynamics.study.verdicts import CLAIMS, ONSET, PARTS, SENTENCE_SEEDS, judge

PAGE = Path(__file__).with_name("claims.md")
FIGURE = "images/study_order.png"
DESIGN = STUDIES["architectures"]
MODELS = dict.fromkeys([*DESIGN.models, *DESIGN.pretrained])
LSTM_OF = {"gru": "lstm"} | dict.fromkeys(DESIGN.matched[1:], DESIGN.matched[0])
TIMESCALE_PAIR = PLAIN, WITH_TIMESCALES = "lstm_matched", "lstm_timescales"
RARE_WORDS = "rare_words.csv"
DRAWN = {"lstm_matched": "LSTM", "transformer": "Transformer", "mamba": "Mamba"}
LABELS = {
    "part of speech": "part of speech, by similarity",
    "topic": "topic, by similarity",
    "topic read-out": "topic, by read-out",
    "the window's shape": "the swap window's shape",
    "reading times": "a fit to reading times",
}
DATED = "the step of the onset of "  # how the control of a part on order begins
MARKS = {"supported": "✓", "not supported": "✗", INCONCLUSIVE: "?", NOT_TESTABLE: "∅"}
# The questions on slow units that the table of verdicts has, each as its rule's positive answer.
ASKED = {
    "Q1b": "Slow units come before agreement with an adjacent subject",
    "Q2a": "Slow units come before topic",
    "Q3a": "Agreement depends on slower units",
    "Q4a": "Effective context grows with the share of slow units",
}


def sooner(row):
    return f"{2 ** abs(row['value']):.0f} times {'sooner' if row['value'] > 0 else 'later'}"


def rho(row):
    return f"ρ = {row['value']:.2f}, against {row['control']:.2f}"


def share(row):
    slowest, random = (number(x, "z.0%") for x in (row["value"] + row["control"], row["control"]))
    return f"{slowest} against {random}"


def nats(row):
    return f"{number(row['value'], '+z.3f')} nats"


# The opening table: each row's part, its positive answer, and how its number is shown.
GLANCE = [
    ("Q5a", "Part of speech comes before topic", sooner),
    ("Q5b", "The unigram phase comes before the bigram phase", None),
    ("Q5c", "The bigram phase comes before the trigram phase", None),
    ("Q5d", "Words are learned in the LSTM's order, against another LSTM", rho),
    ("Q5e", "That holds beyond what frequency and length predict", rho),
    ("Q6b", "The swap window is closer to a power law than to an exponential", None),
    ("Q6c", "It takes its shape before agreement with an adjacent subject", sooner),
    ("Q6e", "It takes its shape before recall", sooner),
    ("Q7a", "Silencing the slowest units loses more distant context than random ones", share),
    ("Q7b", "So does holding the slowest heads at their means", share),
    ("Q7c", "So does holding the five slowest directions", share),
    ("Q8a", "Timescales that are set beforehand help on rare words, in short passages", nats),
    ("Q8b", "They add to the gain from distant context", nats),
    ("Q9a", "The fit to reading times goes on rising, and does not peak", nats),
]


def imported(study):
    """By model, its entry in the study's plan."""
    return read_table(study / PLAN) if (study / PLAN).is_file() else {}


def statistics(study):
    return pd.concat(
        pd.read_csv(study / "statistics" / f"{run}.csv", dtype={"unmet": str}).assign(model=model)
        for model, about in imported(study).items()
        for run in about["runs"]
    )


def judged(study):
    return judge(statistics(study), LSTM_OF)


def markdown(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def cells(rows, models, shown):
    """For each model, what is `shown` of its rows, or a blank if it has none."""
    by_model = dict(list(rows.groupby("model")))
    return [shown(by_model[model]) if model in by_model else "" for model in models]


def cell(rows):
    row = rows.iloc[0]
    value, low, high, control = (
        number(row[key], "z.3f" if abs(row["value"]) < 0.1 else "z.2f")
        for key in ("value", "ci_low", "ci_high", "control")
    )
    mark = MARKS.get(row["verdict"], f"**{row['verdict']}:**")
    if row["verdict"] == NOT_TESTABLE:  # its number would invite a reading
        return f"{mark} *{row['reason'].removeprefix('it ').partition(', which')[0]}*"
    lines = [f"{mark} **{value}**" if known(row["value"]) else mark]
    lines += [f"{low} to {high}"] * known(row["ci_low"])
    if (first := row["control_is"].removeprefix(DATED)) != row["control_is"]:
        lines += [f"{first} at step {row['control']:,.0f}"] * known(row["control"])
    else:
        lines += [f"control {control}"] * known(row["control"])
    reason = row["reason"].removesuffix(SENTENCE_SEEDS).rstrip("; ")  # the page says that once
    lines += [f"*{reason}*"] * bool(reason)
    lines += [f"*{seeds_needed(row['seeds_to_settle'])} seeds*"] * known(row["seeds_to_settle"])
    return "<br>".join(lines)


def parts(table, titles, models, published=False):
    rows = []
    for claim, asked in table[table["model"].isin(models)].groupby("claim", sort=False):
        rows.append([f"**{claim}**", f"**{titles[claim]}**"])
        for part, each in asked.groupby("part", sort=False):
            said = ["; ".join(dict.fromkeys(filter(None, each["published"])))] * published
            about = [part, each["statistic"].iloc[0], each["rule"].iloc[0], *said]
            rows.append([*about, *cells(each, models, cell)])
    header = ["part", "statistic", "rule", *["published"] * published, *models]
    return markdown(header, rows)


def mark(rows):
    """Of one model, on all parts of a claim or on one part of a question."""
    verdict, rule = jointly(rows["verdict"]), PARTS[rows["part"].iloc[0]].rule
    if verdict == INCONCLUSIVE:
        needed = rows["seeds_to_settle"][rows["verdict"] == INCONCLUSIVE].max(skipna=False)
        return f"? {seeds_needed(needed)}".strip()
    return MARKS.get(verdict) or {rule.positive: "✓", rule.neither: "✗"}.get(verdict, "reverse")


def verdicts(tables, models):
    judged = pd.concat([tables["claims.csv"], tables["questions.csv"]])
    judged, rows = judged[judged["verdict"] != NOT_MEASURED], []
    for name, says in (CLAIMS | ASKED).items():
        asked = judged[judged["part"].str.startswith(name)]
        if len(asked):
            rows.append([f"{name}. {says}", *cells(asked, models, mark)])
    return markdown(["", *models], rows)


def glance(tables):
    """Q8 is asked of the LSTM with set timescales, and stands in the LSTM's column."""
    answers, gates = tables["questions.csv"], tables["gates.csv"]
    answers = answers.assign(model=answers["model"].mask(answers["claim"] == "Q8", PLAIN))
    scores = gates[gates["gate"] == NGRAM.name].set_index("model")
    models = [model for model in DRAWN if model in scores.index]

    def shown(rows, form):
        if (row := rows.iloc[0])["verdict"] == INCONCLUSIVE:
            needs = f"{seeds_needed(row['seeds_to_settle'])} seeds would settle it"
            return f"? {row['reason'] or needs}"
        has_number = form and row["verdict"] != NOT_TESTABLE
        return f"{mark(rows)} {form(row)}" if has_number else mark(rows)

    def from_gate(name, says, form):
        rows = gates[gates["gate"] == name]
        return [says, *cells(rows, models, lambda each: form.format_map(each.iloc[0]))]

    about = f"Test perplexity, against {scores['control'][models].mean():.1f} for a bigram model"
    window = "The swap window's exponent, untrained and trained"
    rows = [
        from_gate(NGRAM.name, about, "{value:.1f}"),
        from_gate("gate-window", window, "{control:.2f} to **{value:.2f}**"),
    ]
    for name, says, form in GLANCE:
        asked = answers[(answers["part"] == name) & answers["model"].isin(models)]
        if len(asked):
            rows.append([f"{says} ({name})", *cells(asked, models, partial(shown, form=form))])
    across = "Seeds that learn agreement across a distractor"
    rows.append(from_gate("gate-distractor", across, "{reached} of {seeds}"))
    return markdown(["", *(f"{DRAWN[m]}, {scores['seeds'][m]} seeds" for m in models)], rows)


def onsets(study):
    rows = statistics(study)
    return rows[(rows["part"] == ONSET) & rows["model"].isin(list(DRAWN))]


def order_figure(rows):
    """A row for each thing, in the order of its onset, and in it a dot for each seed."""
    rows = rows.assign(tokens=rows["control"].astype(float))
    rows["item"] = [capitalised(LABELS.get(item, item)) for item in rows["item"]]
    by_thing = rows.groupby("item")["tokens"]
    # A peak inside a run is interpolated, so a phase at a whole step lies at one of the run's ends.
    is_late = rows["tokens"] == rows["tokens"].max()
    rows["is_rising"] = rows["item"].str.endswith("phase") & is_late & (rows["value"] % 1 == 0)
    usual = by_thing.median().where(by_thing.count() >= by_thing.size() / 4)
    things = usual.sort_values(kind="stable").index.tolist()
    figure, (ax,) = look.panels()
    look.arrange(figure, 1, (2.9, height := 0.3 * len(things)), look.Margins(1.85, 0.9, 0.46, 0.16))
    for (model, thing), seeds in rows.groupby(["model", "item"], sort=False):
        number, tokens = list(DRAWN).index(model), seeds["tokens"].dropna()
        y, shade = things.index(thing) + 0.3 * (number - 1), look.colour(number)
        style = {"color": shade, "lw": 0.7, "ms": 2.8, "label": DRAWN[model]}
        ax.plot(tokens, [y] * len(tokens), marker="os^"[number], **style)
        if seeds["is_rising"].any():
            ax.plot(tokens.max(), y, "os^"[number], color=shade, mfc="white", ms=3.2, mew=0.7)
        if missing := len(seeds) - len(tokens):
            beside = {"transform": ax.get_yaxis_transform(), "color": shade, "size": 6}
            ax.text(1.03, y, f"{missing} of {len(seeds)}", va="center", **beside)
    for y in range(0, len(things), 2):
        ax.axhspan(y - 0.5, y + 0.5, color="#F3F3F3", lw=0, zorder=0)
    ax.text(1.03, 1.01, "seeds without it", transform=ax.transAxes, size=7)
    ax.set_yticks(range(len(things)), [textwrap.fill(each, 30) for each in things], linespacing=0.9)
    ax.set(xlabel="Tokens trained on", ylim=(len(things) - 0.5, -0.5))
    ax.xaxis.set_label_coords(0.5, -0.24 / height)
    look.log_scale(ax, "x")
    return look.with_legend(figure)


def reached(gates, models):
    def shown(rows):
        row = rows.iloc[0]
        span = " to ".join(dict.fromkeys(figures(row[end]) for end in ("low", "high")))
        mark = "✓" if row["reached"] == row["seeds"] else f"{row['reached']} of {row['seeds']}:"
        return f"{mark} {span}<br>against {figures(row['control'])}"

    models = [model for model in models if model in set(gates["model"])]
    rows = [[asks, *cells(each, models, shown)] for asks, each in gates.groupby("asks", sort=False)]
    return markdown(["every seed must reach", *models], rows)


def rare_words(study):
    """What set timescales add to a word's log-probability, with Welch's interval over seeds."""
    if not (study / RARE_WORDS).is_file():
        return f"It needs {PLAIN} and {WITH_TIMESCALES} from one folder.\n"
    table = pd.read_csv(study / RARE_WORDS)
    nats = table.pivot_table("nats", ["model", "run"], ["length", "band"])
    (short, long), bands = nats.columns.levels

    def shown(by_run):
        difference = estimate_difference(by_run[WITH_TIMESCALES], by_run[PLAIN])
        return "{}<br>{} to {}".format(*(number(x, "+z.3f") for x in difference))

    header = [f"{a:,} to {b - 1:,}" if a else f"under {b:,}" for a, b in pairwise(bands)]
    read = {f"in passages of {length:,} words": nats[length] for length in (short, long)}
    read["long passages less short ones"] = nats[long] - nats[short]
    rows = [[name, *(shown(each[band]) for band in bands)] for name, each in read.items()]
    return markdown(["occurrences in the training text", *header, f"{bands[-1]:,} or more"], rows)


def page(path=PAGE, tables=None):
    study = path.with_name("study")
    tables, models = tables or judged(study), list(imported(study))
    seeded = [model for model in models if model not in DESIGN.once]
    trained = [model for model in seeded if model not in DESIGN.pretrained]
    pretrained = [model for model in seeded if model in DESIGN.pretrained]
    asked = pd.concat([claims := tables["claims.csv"], tables["questions.csv"]])
    written = {
        "glance": glance(tables),
        "verdicts": verdicts(tables, seeded),
        "rare_words": rare_words(study),
        "gates": reached(tables["gates.csv"], models),
        "questions": parts(tables["questions.csv"], QUESTIONS, trained),
        "pretrained": parts(asked, CLAIMS | QUESTIONS, pretrained),
        "claims": parts(claims, CLAIMS, trained, published=True),
    }
    block = re.compile(
        r"(<!-- (\w+), written by generate_claims.py -->\n).*?(?=<!-- end -->)", re.S
    )
    return block.sub(lambda match: f"{match[1]}\n{written[match[2]]}\n", path.read_text("utf-8"))


def write(path=PAGE):
    study = path.with_name("study")
    write_tables(study, tables := judged(study))
    if len(rows := onsets(study)):
        with look.house_style():
            (path.parent / FIGURE).write_bytes(look.rendered(order_figure(rows), "png"))
    else:
        (path.parent / FIGURE).unlink(missing_ok=True)
    path.write_text(page(path, tables), "utf-8")


if __name__ == "__main__":
    write()
