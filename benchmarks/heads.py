"""Ablating each head in turn, against a loop of nnsight traces on the same passages.

    python -m benchmarks.heads [--passages 2] [--tokens 128] [--data FOLDER]

The model is distilgpt2, and the text is Anna Karenina. Heads are held at their means. The peer
reads all passages as one batch, and is timed on one head of each layer, since every head costs it
the same. Times are CPU seconds.
"""

import argparse
import resource
from importlib.util import find_spec
from pathlib import Path
from time import process_time

import numpy as np
import torch

import lm_dynamics
from benchmarks.__main__ import row
from benchmarks.timescale_map import DATA, NOVEL
from lm_dynamics.cli.process import speed_up_process
from lm_dynamics.models.arithmetic import describe_device
from lm_dynamics.models.protocol import gathered
from lm_dynamics.models.units import HEAD, holding

MODEL = "distilbert/distilgpt2"
INSTALL = "pip install --target PEERS nnsight, and add PEERS to the end of PYTHONPATH"


def timed(work, *args, **options):
    start = process_time()
    return work(*args, **options), process_time() - start


def ours(network, passages, at, heads, means):
    """(heads, passages, scored tokens)."""
    held = holding([{space: [unit]} for space, unit in heads for _ in passages], means)
    rows = [*passages] * len(heads)
    scores = network.score(rows, [at] * len(rows), (), held)
    return scores[:, at].view(len(heads), len(passages), -1)


@torch.no_grad()
def traced(peer, ids, at, space, unit, mean, **options):
    """One head's scores. With `logits_to_keep`, the peer decodes only the scored positions too."""
    own = slice(unit * space.size, (unit + 1) * space.size)
    with peer.trace(ids, use_cache=False, **options):
        peer.transformer.h[space.site.layer].attn.c_proj.input[:, :, own] = mean[own]
        logits = peer.lm_head.output.save()
    logits = logits if options else logits[:, at - 1]
    return logits.log_softmax(2).gather(2, ids[:, at, None])[..., 0]


def race(network, peer, passages, means):
    ids, length = torch.as_tensor(passages), passages.shape[1]
    cases = {
        "a tenth of the tokens, as the ablation scores": np.arange(9, length, 10),
        "every token": np.arange(1, length),
    }
    heads = [(space, unit) for space in means for unit in range(space.count)]
    for name, at in cases.items():
        scores, seconds = timed(ours, network, passages, at, heads, means)
        places, usual, tuned = torch.as_tensor(at), 0.0, 0.0
        for space, mean in means.items():
            expected, spent = timed(traced, peer, ids, places, space, 3, mean)
            torch.testing.assert_close(scores[heads.index((space, 3))], expected, atol=1e-3, rtol=0)
            usual += spent * space.count
            if len(at) < length - 1:
                spent = timed(traced, peer, ids, places, space, 3, mean, logits_to_keep=places - 1)[
                    1
                ]
                tuned += spent * space.count
        row(name, seconds, usual, "3x")
        if tuned:
            row("  if the peer too decodes only those", seconds, tuned, "none")


def memory(network, ids, means):
    """The top layer's heads, which are the quickest to read."""
    heads = [(space, unit) for space in [*means][-1:] for unit in range(2)]
    for count in (32, 128):
        ours(network, ids[: count * 32].reshape(count, 32), np.arange(9, 32, 10), heads, means)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"peak memory after {count} passages: {peak:.0f} MB")


def main(data, count, length):
    speed_up_process()  # as analyze.py does; the peer gets it too
    model = lm_dynamics.load(f"hf:{MODEL}")
    network, text = model.network, (data / NOVEL).read_text("utf-8")[20_000:60_000]
    ids = model.vocabulary.encode(model.tokenize(" ".join(text.split())))
    passages = ids[: count * length].reshape(count, length)
    sites = [site for site in network.sites if site.name == HEAD]
    values = gathered(network.activations(passages, sites))
    means = {network.space(site): values[site].mean(0) for site in sites}
    print(f"{network.describe()}; {count} passages of {length}; {describe_device(network.device)}")
    memory(network, ids, means)
    if find_spec("nnsight") is None:
        print(f"The race needs nnsight: {INSTALL}")
        return
    from nnsight import NNsight
    from transformers import AutoModelForCausalLM

    peer = NNsight(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
    space = next(iter(means))  # a first trace is slower than the rest
    traced(peer, torch.as_tensor(passages[:, :4]), torch.arange(1, 4), space, 0, means[space])
    race(network, peer, passages, means)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--passages", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    main(args.data, args.passages, args.tokens)
