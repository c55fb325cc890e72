"""A transformer's curves, against one plain `transformers` forward pass for each context.

    python -m benchmarks.transformer_map [--model ORG/NAME] [--trials 20] [--warmup 100]

The text is Anna Karenina. The baseline is timed on one trial, and multiplied up by tokens.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import lm_dynamics
from benchmarks.timescale_map import (
    DATA,
    NOVEL,
    TimedMap,
    timed,
    tokens_in,
    with_share_of_matrix_rate,
)
from lm_dynamics.cli.process import speed_up_process

MODEL = "distilbert/distilgpt2"


@torch.no_grad()
def plain_curve(model, warmup, trial, positions):
    """One trial's mean difference below the top block: (layers, positions, units)."""
    states = []
    for context in (trial.context, *trial.random_contexts):
        ids = torch.tensor([[*warmup, *context, *trial.shared]], device=model.device)
        hidden = model(ids, output_hidden_states=True, use_cache=False).hidden_states
        states.append(torch.cat(hidden[1:-1])[:, -positions:])
    return (torch.stack(states[1:]) - states[0]).abs().mean(0).cpu()


def race(model, plain, text, **settings):
    """`plain` is the same model as `transformers` has it, on the same device."""
    ours = TimedMap(model, text, **settings)
    chosen, prefix = ours.trials, ours.calibration.warmup
    window = ours.plan.onset + ours.plan.shared
    slow, seconds = timed(lambda: plain_curve(plain, prefix, chosen[0], window))
    deviations = torch.stack([*ours.calibration.deviation.values()])[:-1, None].cpu()
    curves = np.array([layer.difference[0].T for layer in ours.curves[:-1]])

    def read_plainly(some):
        return tokens_in(some) + len(prefix) * sum(1 + len(t.random_contexts) for t in some)

    blocks = map(plain.get_submodule, model.network.anatomy.blocks)
    weights = sum(w.numel() for block in blocks for w in block.parameters() if w.ndim == 2)
    # Only the products with weights count, on the contexts and shared segments, with no padding.
    rate = 2 * weights * tokens_in(chosen) / ours.reading
    baseline = seconds * read_plainly(chosen) / read_plainly(chosen[:1])
    return ours.against(baseline, curves - (slow / deviations).numpy(), 1e-3, rate)


def run(data=DATA, name=MODEL, trials=20, warmup=100):
    speed_up_process()  # as analyze.py does; the baseline gets it too
    model = lm_dynamics.load(f"hf:{name}")
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    settings = {"trials": trials, "warmup": warmup, "normalisation_tokens": 2000}
    return with_share_of_matrix_rate(lambda: race(model, plain, data / NOVEL, **settings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--warmup", type=int, default=100)
    args = parser.parse_args()
    print(json.dumps(run(args.data, args.model, args.trials, args.warmup), indent=2))
