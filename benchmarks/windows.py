"""The windows of every head and dimension of a transformer: tokens read, speed and memory.

    python -m benchmarks.windows [--model ORG/NAME] [--passages 128]

The text is Anna Karenina. Seconds are the processor's, over all threads. Memory needs Linux.
"""

import argparse
import json
import re
from pathlib import Path
from time import process_time

import torch

import lm_dynamics
from benchmarks.timescale_map import DATA
from lm_dynamics.analyses import AnalysisSettings
from lm_dynamics.cli.process import speed_up_process
from lm_dynamics.models.arithmetic import linear, measuring
from lm_dynamics.pipeline.passages import Text, spaces_named
from lm_dynamics.pipeline.plan import make_plan
from lm_dynamics.pipeline.swaps import draw_swaps, measure_windows
from lm_dynamics.text.reading import read_text

MODEL = "distilbert/distilgpt2"


def product_rate(network, size=2048):
    """Operations a second of the faster back end, on large square matrices."""
    x, weight, seconds = torch.randn(size, size), torch.nn.Parameter(torch.randn(size, size)), []
    with measuring(network):
        for multiply in (torch.mm, linear) * 3:
            start = process_time()
            multiply(x, weight)
            seconds.append(process_time() - start)
    return 2 * size**3 / min(seconds)


def measured(network, swaps):
    """Its seconds, the tokens that the model read, and the peak of resident memory in MB."""
    spaces, read = [*spaces_named(network, "block"), *spaces_named(network, "head")], []
    embedding = network.model.get_input_embeddings()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    with embedding.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel())):
        start = process_time()
        for windows in measure_windows(network, swaps, spaces).values():
            windows.table()
        seconds = process_time() - start
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return seconds, sum(read), int(peak) / 1024


def run(data=DATA, name=MODEL, passages=128):
    speed_up_process()  # as analyze.py does
    model = lm_dynamics.load(f"hf:{name}")
    network, plan = model.network, make_plan(model, AnalysisSettings(), 0)
    documents = read_text(data / "anna_karenina.txt", model.tokenizer)
    swaps = draw_swaps(Text.of(documents, "the text", model.codec, plan), network.max_context)
    blocks = map(network.model.get_submodule, network.anatomy.blocks)
    weights = sum(w.numel() for block in blocks for w in block.parameters() if w.ndim == 2)
    few, many = swaps.first(passages // 4), swaps.first(passages)
    *_, few_peak = measured(network, few)
    before = product_rate(network)
    seconds, tokens, peak = measured(network, many)
    rate = max(before, product_rate(network))
    # Only the products with weights count, on one reading before the swap and two after it.
    needed = len(many) * (len(swaps.prefix) + swaps.before + 2 * (swaps.after + 1))
    return {
        "seconds for 256 passages": round(seconds * 256 / len(many), 1),
        "tokens read, over those needed (target: 1)": round(tokens / needed, 3),
        "matrix-multiply rate, GFLOP/s": round(rate / 1e9),
        "share of that rate (target: 0.6 or more)": round(2 * weights * needed / seconds / rate, 3),
        f"peak MB with {len(few)} and {len(many)} passages": [round(few_peak), round(peak)],
        "ratio of those peaks (target: 1)": round(peak / few_peak, 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--passages", type=int, default=128)
    args = parser.parse_args()
    print(json.dumps(run(args.data, args.model, args.passages), indent=2))
