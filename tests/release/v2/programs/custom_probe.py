"""A probe of your own. Run plain_loop.py first: this one is tried on its snapshots.

The same function works during training, as ProbeCallback(..., custom_probes=[saturation]) or
    python train.py probes.custom=examples/custom_probe.py:saturation
"""

import lm_dynamics


def saturation(model, probe_set, threshold=0.9):
    """The share of each layer's outputs that lie close to -1 or 1."""
    for layer, outputs in probe_set.states(model).items():  # each (words, units)
        share = (outputs.abs() > threshold).float().mean()
        yield lm_dynamics.Row("saturated_share", share, layer=layer)


if __name__ == "__main__":
    results = lm_dynamics.analyze("runs/plain-loop", preset="none", custom_probes=[saturation])
    ours = results.metrics.query("metric == 'saturated_share'")
    print(ours.pivot(index="step", columns="layer", values="value"))
