"""Judges study/statistics/, from `make replicate`, into study/*.csv and the table of claims.md."""

import re
from pathlib import Path

import pandas as pd

from lm_dynamics.claims.verdicts import CLAIMS, judge
from lm_dynamics.cli.replicate import MODELS, VARIANTS
from lm_dynamics.report.wording import known, number
from lm_dynamics.store.tables import write_tables

PAGE = Path(__file__).with_name("claims.md")
STUDY = PAGE.with_name("study")
TABLE = re.compile(r"(?<=<!-- written by generate_claims.py -->\n).*(?=<!-- end -->)", re.DOTALL)
MARKS = {"supported": "✓", "not supported": "✗", "inconclusive": "?"}


def judged(models):
    runs = [
        pd.read_csv(path).assign(model=model)
        for model in models
        for path in sorted(STUDY.glob(f"statistics/{model}-*.csv"))
    ]
    return judge(pd.concat(runs), {"gru_fast": "lstm_fast"})


def cell(row):
    value, low, high, control = (
        number(row[key], "z.3f" if abs(row["value"]) < 0.1 else "z.2f")
        for key in ("value", "ci_low", "ci_high", "control")
    )
    lines = [f"{MARKS[row['verdict']]} **{value}**" if known(row["value"]) else "?"]
    lines += [f"{low} to {high}"] * known(row["ci_low"])
    lines += [f"control {control}"] * known(row["control"])
    lines += [f"*{row['reason']}*"] * bool(row["reason"])
    return "<br>".join(lines)


def page():
    lines = [f"\n| part | statistic | to hold | published | {' | '.join(MODELS)} |"]
    lines.append("|---" * (4 + len(MODELS)) + "|")
    for claim, parts in judged(MODELS)["claims.csv"].groupby("claim", sort=False):
        lines.append(f"| **{claim}** | **{CLAIMS[claim]}** |")
        for part, rows in parts.groupby("part", sort=False):
            cells = {row["model"]: cell(row) for _, row in rows.iterrows() if row["model"]}
            published = "; ".join(dict.fromkeys(filter(None, rows["published"])))
            about = [part, rows["statistic"].iloc[0], rows["rule"].iloc[0], published]
            lines.append(f"| {' | '.join([*about, *(cells.get(m, '') for m in MODELS)])} |")
    return TABLE.sub(lambda _: "\n".join(lines) + "\n\n", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    write_tables(STUDY, judged(MODELS) | {"variants.csv": judged(VARIANTS)["checks.csv"]})
    PAGE.write_text(page(), "utf-8")
