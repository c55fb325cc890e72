"""Each figure against its baseline, timed in this run on the same threads."""

import argparse
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import torch

from benchmarks import baselines
from benchmarks.processes import alone
from lm_dynamics.models.arithmetic import choose_device, describe_device, has_bfloat16

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


class Race(NamedTuple):
    experiment: str
    perplexity: int  # that the classic recipe is known to have...
    epochs: int  # ...after this many
    target: str
    samples: int  # of the baseline's step


QUICK = Race("wikitext2_quick", 234, 1, "40x", 4)
LONG = Race("wikitext2", 106, 40, "13.3x", 10)


class Bench:
    def __init__(self, data, precisions, rounds):
        self.data, self.precisions, self.rounds = data, precisions, rounds
        self.wikitext = f"data.path={data / 'wikitext-2'}"

    def classic(self):
        overrides = ["data=wikitext2", self.wikitext]
        self._steps("classic step", "baselines.word_step", overrides, 30, "1.4x")

    def character(self):
        overrides = [
            "model=char_lstm",
            f"model.hidden_size={baselines.CHARACTER_WIDTH}",
            f"model.num_layers={baselines.CHARACTER_LAYERS}",
            f"model.embedding_size={baselines.CHARACTER_EMBEDDING}",
            f"data.vocab_size={baselines.CHARACTERS}",
            f"data.path={self.data / 'anna_karenina.txt'}",
        ]
        self._steps("character step", "baselines.character_step", overrides, 8, "0.97x")

    def quick(self):
        for precision in self.precisions:
            for seed in range(self.rounds):
                overrides = ["probes=none", f"seed={seed}"]
                self._to_perplexity(QUICK, precision, overrides)

    def long(self):
        treebank = f"probes.treebank={self.data / 'ud' / 'en_ewt-ud-train.conllu'}"
        for precision in self.precisions:
            seconds = self._to_perplexity(LONG, precision, [treebank])
            print(
                f"  probes: {seconds['probes']:.0f} s, {seconds['probes'] / seconds['train']:.1%} "
                f"of training (target 5%); taggers, once: {seconds['taggers']:.0f} s"
            )

    def map(self):
        timings = alone("timescale_map.run", self.data)
        row("curves and fits", timings["seconds"], timings["baseline_seconds"], "150x")
        print(f"  {timings['share_of_matrix_rate']:.0%} of the matrix-multiply rate")
        print(f"  the curves differ by at most {timings['largest_difference']:.1e}")

    def transformer(self):
        timings = alone("transformer_map.run", self.data)
        row("distilgpt2's curves and fits", timings["seconds"], timings["baseline_seconds"], "3x")
        print(f"  {timings['share_of_matrix_rate']:.0%} of the matrix-multiply rate (target 70%)")
        print(f"  the curves differ by at most {timings['largest_difference']:.1e}")

    def _steps(self, name, baseline, overrides, steps, target):
        for precision in self.precisions:
            ours = [*overrides, f"trainer.precision={precision}"]
            # Turn about, since a machine's speed drifts.
            pairs = [
                (alone("training.step", ours, steps), alone(baseline, steps))
                for _ in range(self.rounds)
            ]
            row(f"{name}, {precision}", *map(median, zip(*pairs, strict=True)), target)
            print(
                f"  by round: {', '.join(f'{theirs / seconds:.2f}x' for seconds, theirs in pairs)}"
            )

    def _to_perplexity(self, race, precision, overrides):
        chosen = [f"experiment={race.experiment}", self.wikitext, f"trainer.precision={precision}"]
        if torch.cuda.is_available():
            chosen.append("optimizer.sparse_rows=false")  # it would wait for the GPU at every step
        summary, steps = alone("training.whole", [*chosen, *overrides], race.samples)
        baseline = mean(steps) * baselines.WIKITEXT2_STEPS * race.epochs
        row(f"{race.experiment}, {precision}", summary["seconds"]["train"], baseline, race.target)
        print(f"  the baseline's step took from {min(steps):.3f} to {max(steps):.3f} s")
        reached = summary["valid_perplexity"]
        verdict = "reached" if reached <= race.perplexity else "MISSED, so the ratio does not count"
        print(f"  validation perplexity {reached:.1f}: {race.perplexity} {verdict}", flush=True)
        return summary["seconds"]


def row(name, ours, baseline, target):
    seconds = f"{ours:.3f} s against {baseline:.3f} s"
    print(f"{name}: {seconds} = {baseline / ours:.2f}x (target {target})", flush=True)


def main():
    names = ["classic", "character", "quick", "map", "transformer", "long"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(names)}; default all"
    )
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/performance.md")
    parser.add_argument("--precision", choices=["32", "bf16"], help="default: all the hardware has")
    parser.add_argument("--rounds", type=int, default=3, help="of classic, character and quick")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(names)}")
    if not (options.data / "wikitext-2").is_dir():
        parser.error(f"{options.data} lacks the data; docs/performance.md says what --data needs")
    device = choose_device()
    offered = ["32", "bf16"] if has_bfloat16(device) else ["32"]
    bench = Bench(
        options.data, [options.precision] if options.precision else offered, options.rounds
    )
    print(f"{describe_device(device)}; torch {torch.__version__}", flush=True)
    for name in options.names or names:
        getattr(bench, name)()


if __name__ == "__main__":
    main()
