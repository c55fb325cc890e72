"""An analysis of your own. Run plain_loop.py first: this one is tried on its snapshots.

The command line names the same class:
    python analyze.py checkpoint=runs/plain-loop analysis.stages=examples/custom_stage.py:SlowCost
"""

import lm_dynamics
from lm_dynamics import Column, Table

COSTS = Table(
    "slow_costs.csv",
    "What silencing each of the slowest units costs.",
    [
        Column("step", int, "the snapshot"),  # A first column of this name is filled in for you.
        Column("layer", int, "counted from 0"),
        Column("unit", int, "counted from 0 within its layer"),
        Column("area", float, "the area under the unit's difference curve"),
        Column("cost", float, "the rise in loss without the unit, in nats per token"),
    ],
)


class SlowCost(lm_dynamics.Stage):
    needs = ("units.csv", "readout")
    gives = (COSTS,)
    every_snapshot = True

    def __init__(self, count=3):
        self.count = count

    def run(self, job):
        model = job.model
        tokens = model.vocabulary.decode(model.codec.encode(job.documents).ids[:500])
        intact = model.log_probabilities(tokens).mean()
        slowest = job.tables["units.csv"].nlargest(self.count, "area")[["layer", "unit", "area"]]
        slowest["cost"] = [
            intact - model.log_probabilities(tokens, silenced={layer: [unit]}).mean()
            for layer, unit in zip(slowest.layer, slowest.unit, strict=True)
        ]
        return {COSTS: slowest}


if __name__ == "__main__":
    results = lm_dynamics.analyze(
        "runs/plain-loop", preset="timescales", trials=20, custom_stages=[SlowCost()]
    )
    print(results.slow_costs.tail(6))
