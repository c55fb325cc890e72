"""Peak memory of analysing a series of GPT-2's size, with probes and self-similarity.

The snapshots are one model with noise added, so the results mean nothing. Arguments that are not
listed here go to analyze.py:

    python benchmarks/series_memory.py text=novel.txt data.path=wikitext-2 probes.words=4000
"""

import argparse
import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

ALLOWANCE = 1.5e9  # bytes beyond one copy of the weights


def write_series(name: str, snapshots: int, folder: Path) -> int:
    """Returns the size of the weights."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    torch.manual_seed(0)
    for step in reversed(range(snapshots)):
        model.save_pretrained(folder / f"checkpoint-{100 * step}")
        for weight in model.parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.1 * weight.std().item())
    return sum(weight.nbytes for weight in model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--snapshots", type=int, default=3)
    options, overrides = parser.parse_known_args()
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1) as writer:
        weights = writer.submit(
            write_series, options.model, options.snapshots, Path(folder)
        ).result()
        analyze = Path(__file__).parent.parent / "analyze.py"
        subprocess.run([sys.executable, analyze, f"checkpoint={folder}", *overrides], check=True)
        # Only children that have ended count, and the writer has not. Linux gives kilobytes.
        peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(
        f"peak {peak / 1e9:.2f} GB; the weights plus 1.5 GB are {(weights + ALLOWANCE) / 1e9:.2f}"
    )


if __name__ == "__main__":
    main()
