"""Judges study/statistics/ into study/*.csv, and the tables and the figure of claims.md."""

import re
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd

from lm_dynamics.cli.replicate_plan import PLAN
from lm_dynamics.core.tables import read_table, write_tables
from lm_dynamics.pipeline.claims import INCONCLUSIVE, NOT_MEASURED, NOT_TESTABLE, jointly
from lm_dynamics.report import look
from lm_dynamics.report.wording import figures, known, number
from lm_dynamics.study.designs import STUDIES
from lm_dynamics.study.questions import QUESTIONS
from lm_dynamics.study.report import seeds_needed
from lm_dynamics.study.verdicts import CLAIMS, ONSET, PARTS, SENTENCE_SEEDS, judge

PAGE = Path(__file__).with_name("claims.md")
FIGURE = "images/study_order.png"
DESIGN, RETIRED = STUDIES["architectures"], "lstm_fast"  # which only `study=full` has
MODELS = dict.fromkeys([*DESIGN.models, RETIRED, *DESIGN.pretrained])
LSTM_OF = {"gru": "lstm"} | dict.fromkeys(DESIGN.matched[1:], DESIGN.matched[0])
DRAWN = {"lstm_matched": "LSTM", "transformer": "Transformer", "mamba": "Mamba"}
CAPTION = (
    "A dot is one seed's onset: the point from which a measure keeps half of its gain, or at which "
    "an n-gram phase is highest. On the right are the seeds that did not clearly learn the thing."
)
DATED = "the step of the onset of "  # how the control of a part on order begins
MARKS = {"supported": "✓", "not supported": "✗", INCONCLUSIVE: "?", NOT_TESTABLE: "∅"}
# The parts that the opening table has, each as its rule's positive answer.
ASKED = {
    "Q1b": "Slow units come before agreement with an adjacent subject",
    "Q2a": "Slow units come before topic",
    "Q3a": "Agreement depends on slower units",
    "Q4a": "Effective context grows with the share of slow units",
    "Q5a": "Part of speech comes before topic",
    "Q5b": "The unigram phase comes before the bigram phase",
    "Q5c": "The bigram phase comes before the trigram phase",
    "Q5d": "Words are learned in the LSTM's order",
    "Q6b": "The window is a power law, and not an exponential",
    "Q6c": "It takes its shape before agreement with an adjacent subject",
    "Q6e": "It takes its shape before recall",
    "Q7a": "The slowest units carry more of the gain from distant context than random ones",
    "Q7b": "So do the slowest heads",
    "Q7c": "So do the slowest directions",
    "Q8a": "Set timescales help on rare words",
    "Q8b": "They add to the gain from distant context",
    "Q9a": "The fit to reading times goes on rising, and does not peak",
}


def imported(study):
    """By model, its entry in the plan of the study that it was last taken from."""
    return read_table(study / PLAN) if (study / PLAN).is_file() else {}


def statistics(study):
    return pd.concat(
        pd.read_csv(path).assign(model=model)
        for model in MODELS
        for path in sorted(study.glob(f"statistics/{model}-*.csv"))
    )


def judged(study):
    """A model is not compared with one that is left from an earlier study."""
    new = imported(study)
    return judge(statistics(study), {a: b for a, b in LSTM_OF.items() if (a in new) == (b in new)})


def markdown(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def cell(row):
    value, low, high, control = (
        number(row[key], "z.3f" if abs(row["value"]) < 0.1 else "z.2f")
        for key in ("value", "ci_low", "ci_high", "control")
    )
    mark = MARKS.get(row["verdict"], f"**{row['verdict']}:**")
    if row["verdict"] == NOT_TESTABLE:  # its number would invite a reading
        return f"{mark} *{row['reason']}*"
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
            cells = {row["model"]: cell(row) for _, row in each.iterrows()}
            said = ["; ".join(dict.fromkeys(filter(None, each["published"])))] * published
            about = [part, each["statistic"].iloc[0], each["rule"].iloc[0], *said]
            rows.append([*about, *(cells.get(model, "") for model in models)])
    return markdown(["part", "statistic", "rule", *["published"] * published, *models], rows)


def rules():
    def control(part):
        return "" if part.control.startswith(DATED) else part.control

    rows = [
        [part.name, part.statistic, control(part), str(part.rule)]
        for part in PARTS.values()
        if part.claim[0] == "Q" and part.claim > "Q4" and not part.is_check
    ]
    return markdown(["part", "statistic", "control", "rule"], rows)


def mark(rows):
    """Of one model, on all parts of a claim or on one part of a question."""
    verdict, rule = jointly(rows["verdict"]), PARTS[rows["part"].iloc[0]].rule
    if verdict == INCONCLUSIVE:
        needed = rows["seeds_to_settle"][rows["verdict"] == INCONCLUSIVE].max(skipna=False)
        return f"? {seeds_needed(needed)}".strip()
    return MARKS.get(verdict) or {rule.positive: "✓", rule.neither: "✗"}.get(verdict, "reverse")


def verdicts(tables, models, names):
    judged = pd.concat([tables["claims.csv"], tables["questions.csv"]])
    judged, rows = judged[judged["verdict"] != NOT_MEASURED], []
    for name, says in (CLAIMS | ASKED).items():
        asked = judged[judged["part"].str.startswith(name)]
        marks = {model: mark(each) for model, each in asked.groupby("model")}
        rows += [[f"{name}. {says}", *(marks.get(model, "") for model in models)]] * bool(marks)
    return markdown(["", *map(names.get, models)], rows)


def onsets(study):
    rows = statistics(study)
    return rows[(rows["part"] == ONSET) & rows["model"].isin(list(DRAWN))]


def order_figure(rows):
    """A row for each thing, in the order of its onset, and in it a dot for each seed."""
    rows = rows.assign(tokens=rows["control"].astype(float))
    things = np.log(rows["tokens"]).groupby(rows["item"]).mean().sort_values().index.tolist()
    figure, (ax,) = look.panels()
    look.arrange(figure, 1, (2.7, 0.27 * len(things)), look.Margins(1.45, 0.75, 0.46, 0.16))
    for (model, thing), seeds in rows.groupby(["model", "item"], sort=False):
        number, tokens = list(DRAWN).index(model), seeds["tokens"].dropna()
        y, shade = things.index(thing) + 0.27 * (number - 1), look.colour(number)
        style = {"color": shade, "lw": 0.7, "ms": 2.8, "label": DRAWN[model]}
        ax.plot(tokens, [y] * len(tokens), marker="os^"[number], **style)
        if missing := len(seeds) - len(tokens):
            beside = {"transform": ax.get_yaxis_transform(), "color": shade, "size": 6}
            ax.text(1.03, y, f"{missing} of {len(seeds)}", va="center", **beside)
    for y in range(0, len(things), 2):
        ax.axhspan(y - 0.5, y + 0.5, color="#F3F3F3", lw=0, zorder=0)
    ax.text(1.03, 1.01, "not learned", transform=ax.transAxes, size=7)
    ax.set_yticks(range(len(things)), [textwrap.fill(each, 22) for each in things], linespacing=0.9)
    ax.set(xlabel="Tokens trained on", ylim=(len(things) - 0.5, -0.5))
    ax.xaxis.set_label_coords(0.5, -0.24 / (0.27 * len(things)))
    look.log_scale(ax, "x")
    return look.with_legend(figure)


def reached(gates, models):
    def shown(row):
        span = f"{figures(row['low'])} to {figures(row['high'])}"
        mark = "✓" if row["reached"] == row["seeds"] else f"{row['reached']} of {row['seeds']}:"
        return f"{mark} {span}<br>against {figures(row['control'])}"

    rows, models = [], [model for model in models if model in set(gates["model"])]
    for asks, each in gates.groupby("asks", sort=False):
        cells = {row["model"]: shown(row) for _, row in each.iterrows()}
        rows.append([asks, *(cells.get(model, "") for model in models)])
    return markdown(["every seed must reach", *models], rows)


def page(path=PAGE, tables=None):
    study = path.with_name("study")
    tables, new = tables or judged(study), imported(study)
    models, claims = statistics(study)["model"].unique().tolist(), tables["claims.csv"]
    names = {model: model + "†" * bool(new and model not in new) for model in models}
    seeded = [model for model in models if model not in DESIGN.once]
    trained = [model for model in seeded if model not in DESIGN.pretrained]
    opening = verdicts(tables, seeded, names)
    if list(names.values()) != models:
        opening += "\n† Here and below, this model's results are from an earlier study.\n"
    if onsets(study)["control"].notna().any():
        opening += f"\n![When each architecture learns each thing]({FIGURE})\n\n{CAPTION}\n"
    asked = pd.concat([claims, tables["questions.csv"]])
    written = {
        "verdicts": opening,
        "gates": reached(tables["gates.csv"], models),
        "questions": parts(tables["questions.csv"], QUESTIONS, trained),
        "pretrained": parts(asked, CLAIMS | QUESTIONS, list(DESIGN.pretrained)),
        "claims": parts(claims, CLAIMS, trained, published=True),
        "rules": rules(),
    }
    block = re.compile(
        r"(<!-- (\w+), written by generate_claims.py -->\n).*?(?=<!-- end -->)", re.S
    )
    return block.sub(lambda match: f"{match[1]}\n{written[match[2]]}\n", path.read_text("utf-8"))


def write(path=PAGE):
    study = path.with_name("study")
    write_tables(study, tables := judged(study))
    if (rows := onsets(study))["control"].notna().any():
        with look.house_style():
            (path.parent / FIGURE).write_bytes(look.rendered(order_figure(rows), "png"))
    path.write_text(page(path, tables), "utf-8")


if __name__ == "__main__":
    write()
