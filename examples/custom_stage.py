"""An analysis of your own, with a table, a finding and a figure. Run plain_loop.py first.

The command line names the same object:
    python analyze.py checkpoint=runs/plain-loop analysis.stages=examples/custom_stage.py:SLOW_COST
"""

from matplotlib.figure import Figure

import lm_dynamics
from lm_dynamics import Analysis, Column, Finding, Plot, Section, Stage, Table

COSTS = Table(
    "slow_costs.csv",
    "What silencing each of the slowest units costs.",
    [
        Column("step", int, "the snapshot"),  # A first column of this name is filled in for you.
        Column("layer", int, "counted from 0"),  # With these two, a row reaches its unit's page.
        Column("unit", int, "counted from 0 within its layer"),
        Column("area", float, "the area under the unit's difference curve"),
        Column("cost", float, "the rise in loss without the unit, in nats per token"),
        Column("control", float, "the same for another unit of its layer, drawn at random"),
    ],
)


class SlowCost(Stage):
    needs = ("units.csv", "readout")
    gives = (COSTS,)
    every_snapshot = True

    def __init__(self, count=3):
        self.count = count

    def run(self, job):
        model, units, rng = job.model, job.tables["units.csv"], job.rng("slow cost")
        text = " ".join(" ".join(sentence.words) for sentence in job.documents[0].sentences)
        tokens = model.tokenize(text)[:200]
        intact = model.log_probabilities(tokens).mean()

        def cost(layer, unit):
            return intact - model.log_probabilities(tokens, silenced={layer: [unit]}).mean()

        rows, slowest = [], units.nlargest(self.count, "area")[["layer", "unit", "area"]]
        for layer, unit, area in slowest.itertuples(index=False):
            other = rng.choice(units.query(f"layer == {layer} and unit != {unit}")["unit"])
            costs = {"cost": cost(layer, unit), "control": cost(layer, other)}
            rows.append({"layer": layer, "unit": unit, "area": area, **costs})
        return {COSTS: rows}


def mean_costs(results):
    return results.slow_costs.groupby("step", as_index=False)[["cost", "control"]].mean()


def findings(results):
    _, cost, control = mean_costs(results).iloc[-1]
    sentence = f"Silencing a slow unit costs {cost:.3f} nats, and a random one {control:.3f}."
    yield Finding(sentence, "cost", cost, control=control)


def draw(rows, labels):
    figure = Figure(figsize=(3.3, 2.2), layout="constrained")
    ax = figure.subplots()
    ax.plot(rows["step"], rows["cost"], "o-", label="slowest units")
    ax.plot(rows["step"], rows["control"], "x--", label="random units")
    ax.set(xlabel="Training step", ylabel="Rise in loss (nats)")
    ax.legend()
    return figure


PLOT = Plot("slow_costs", "What slow units are worth", "Higher is needed more.", mean_costs, draw)
SECTION = Section("The cost of slow units", [PLOT], findings, question="Are slow units needed?")
SLOW_COST = Analysis("slow_cost", [SlowCost()], [SECTION])

if __name__ == "__main__":
    settings = {"preset": "timescales", "trials": 20, "custom_stages": [SLOW_COST]}
    results = lm_dynamics.analyze("runs/plain-loop", out="runs/slow-cost", **settings)
    print(
        results.slow_costs.tail(3), results["findings"].query("analysis == 'slow_cost'"), sep="\n"
    )
