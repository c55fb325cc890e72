"""Judges study/statistics/ into study/*.csv and the tables of claims.md."""

import re
from pathlib import Path

import pandas as pd

from lm_dynamics.cli.replicate import STUDIES
from lm_dynamics.core.tables import write_tables
from lm_dynamics.pipeline.claims import NOT_MEASURED, NOT_TESTABLE, jointly
from lm_dynamics.report.wording import figures, known, number
from lm_dynamics.study.questions import QUESTIONS
from lm_dynamics.study.verdicts import CLAIMS, SENTENCE_SEEDS, judge

PAGE = Path(__file__).with_name("claims.md")
STUDY = PAGE.with_name("study")
TRAINED, PRETRAINED = list(STUDIES["full"].models), list(STUDIES["full"].pretrained)
MARKS = {"supported": "✓", "not supported": "✗", "inconclusive": "?", NOT_TESTABLE: "∅"}


def judged():
    runs = [
        pd.read_csv(path).assign(model=model)
        for model in TRAINED + PRETRAINED
        for path in sorted(STUDY.glob(f"statistics/{model}-*.csv"))
    ]
    return judge(pd.concat(runs), {"gru": "lstm"})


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
    if row["claim"] in ("Q1", "Q2"):
        lines += [f"slow units at step {row['control']:,.0f}"] * known(row["control"])
    else:
        lines += [f"control {control}"] * known(row["control"])
    reason = row["reason"].removesuffix(SENTENCE_SEEDS).rstrip("; ")  # the page says that once
    lines += [f"*{reason}*"] * bool(reason)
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


def verdicts(claims):
    measured = claims[claims["verdict"] != NOT_MEASURED]
    marks = measured.groupby(["claim", "model"])["verdict"].agg(jointly).map(MARKS)
    rows = [
        [f"{claim}. {says}", *(marks.get((claim, model), "") for model in TRAINED + PRETRAINED)]
        for claim, says in CLAIMS.items()
    ]
    return markdown(["claim", *TRAINED, *PRETRAINED], rows)


def reached(gates):
    def shown(row):
        span = f"{figures(row['low'])} to {figures(row['high'])}"
        mark = "✓" if row["reached"] == row["seeds"] else f"{row['reached']} of {row['seeds']}:"
        return f"{mark} {span}<br>against {figures(row['control'])}"

    rows = []
    for asks, models in gates.groupby("asks", sort=False):
        cells = {row["model"]: shown(row) for _, row in models.iterrows()}
        rows.append([asks, *(cells.get(model, "") for model in TRAINED)])
    return markdown(["every seed must reach", *TRAINED], rows)


def page(tables=None):
    tables, text = tables or judged(), PAGE.read_text("utf-8")
    claims = tables["claims.csv"]
    written = {
        "verdicts": verdicts(claims),
        "gates": reached(tables["gates.csv"]),
        "questions": parts(tables["questions.csv"], QUESTIONS, TRAINED),
        "pretrained": parts(claims, CLAIMS, PRETRAINED),
        "claims": parts(claims, CLAIMS, TRAINED, published=True),
    }
    block = re.compile(
        r"(<!-- (\w+), written by generate_claims.py -->\n).*?(?=<!-- end -->)", re.S
    )
    return block.sub(lambda match: f"{match[1]}\n{written[match[2]]}\n", text)


def write(tables):
    write_tables(STUDY, tables)
    PAGE.write_text(page(tables), "utf-8")


if __name__ == "__main__":
    write(judged())
