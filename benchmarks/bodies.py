"""Training a transformer and a Mamba on WikiText-2, beside a plain `transformers` loop.

Times are CPU seconds on one thread, with the two sides' steps taken in turn.
"""

import argparse
import math
import resource
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import process_time

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, logging

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
BATCH, CONTEXT, RATE, WARM_UP = 8, 128, 2e-3, 2
# The models of conf/model/, which `race` checks by their size.
SHAPES = {
    "transformer": {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 344,
    },
    "mamba": {
        "model_type": "mamba2",
        "num_hidden_layers": 4,
        "num_heads": 4,
        "head_dim": 64,
        "n_groups": 1,
        "state_size": 16,
        "chunk_size": 16,
    },
}


class PlainLoop:
    """`labels=` and fused AdamW, on shuffled windows. Nothing of ours is used here."""

    def __init__(self, preset, folder, device="cpu"):
        ids = {}

        def read(split):
            lines = next(folder.glob(f"*{split}*")).read_text("utf-8").split("\n")[:-1]
            words = (word for line in lines for word in [*line.split(), "<eos>"])
            return torch.tensor([ids.setdefault(word, len(ids)) for word in words], device=device)

        train, self.valid = read("train"), read("valid")
        torch.manual_seed(0)
        shape = {"vocab_size": len(ids), "hidden_size": 128, "tie_word_embeddings": True}
        config = AutoConfig.for_model(**SHAPES[preset], **shape)
        self.model = AutoModelForCausalLM.from_config(config).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE, fused=True)
        windows = train[: len(train) - len(train) % (BATCH * CONTEXT)].view(-1, CONTEXT)
        self.batches, self.seconds = windows[torch.randperm(len(windows))].split(BATCH), []

    def step(self):
        start, batch = process_time(), self.batches[len(self.seconds) % len(self.batches)]
        self.model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds.append(process_time() - start)

    def facts(self):
        step = median(self.seconds[WARM_UP:])
        return step, step * len(self.batches), peak_bytes(), self.model.num_parameters()

    @torch.no_grad()
    def perplexity_after_an_epoch(self):
        while len(self.seconds) < len(self.batches):
            self.step()
        text, half, total = torch.cat([self.valid[-1:], self.valid]), CONTEXT // 2, 0.0
        for first in range(0, len(self.valid), half):
            window, new = (
                text[max(first - half, 0) : first + half + 1],
                min(half, len(self.valid) - first),
            )
            logits = self.model(input_ids=window[None, :-1], logits_to_keep=new).logits[0]
            total += F.cross_entropy(logits, window[-new:], reduction="sum").item()
        return math.exp(total / len(self.valid))


@cache
def plain_loop(*arguments):
    torch.set_num_threads(1)
    logging.set_verbosity_error()
    return PlainLoop(*arguments)


def plain(method, *arguments):
    return getattr(plain_loop(*arguments), method)()


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def process():
    """Each side has its own, so that neither shares the other's memory or its allocator."""
    return ProcessPoolExecutor(1, get_context("spawn"))


def race(preset, folder, overrides, every, steps=None):
    """Our steps' times, peak memory and summary, and the facts of the plain loop between them."""
    import pytorch_lightning as pl

    from benchmarks.training import Enough, prepared

    class InTurn(pl.Callback):
        def on_train_batch_end(self, *_):
            clock.append(process_time())
            if len(clock) % every == 0:
                other.submit(plain, "step", preset, folder).result()
            if len(clock) == steps:
                raise Enough

    torch.set_num_threads(1)
    settings = [
        f"model={preset}",
        "data=wikitext2",
        f"data.path={folder}",
        "trainer.accelerator=cpu",
    ]
    clock = []
    with (
        process() as other,
        prepared([*settings, "probes=none", "probes.steps=[]", *overrides]) as run,
    ):
        other.submit(plain, "step", preset, folder).result()
        with suppress(Enough):
            run.fit([InTurn()])
        *facts, parameters = other.submit(plain, "facts", preset, folder).result()
    assert parameters == run.about.parameters
    return torch.tensor(clock, dtype=torch.float64).diff(), peak_bytes(), run.about.entries(), facts


def apart(function, *arguments):
    with process() as pool:
        return pool.submit(function, *arguments).result()


def compare_steps(preset, folder):
    seconds, memory, _, (step, _, theirs) = apart(race, preset, folder, ["model.dropout=0"], 1, 10)
    ours = seconds[WARM_UP:].median()
    print(f"{preset}'s step: {ours:.3f} s against {step:.3f} s = {step / ours:.2f}x (target 1.5x)")
    print(f"  peak memory: {memory / 1e6:,.0f} MB against {theirs / 1e6:,.0f} MB (target: no more)")


def compare_to_perplexity(preset, folder, epochs, target):
    overrides = ["optimizer=fast", f"trainer.max_epochs={epochs}"]
    seconds, _, summary, (_, epoch, _) = apart(race, preset, folder, overrides, 100)
    ours, reached = seconds.sum(), summary["valid_perplexity"]
    print(f"{preset}, {epochs:g} epochs of the fast recipe: {ours:.0f} s")
    if preset == "transformer":
        print(f"  the plain loop's epoch: {epoch:.0f} s = {epoch / ours:.1f}x")
        verdict = "reached" if reached <= target else "MISSED, so the ratio does not count"
        print(f"  target 5x; validation perplexity {reached:.1f}: {target:.1f} {verdict}")
    test, bigram = summary["test_perplexity"], summary["ngram"]["test_perplexity"]
    print(f"  test perplexity {test:.1f} against the bigram model's {bigram:.1f} (target: lower)")


def main():
    names = ["steps", "fast", "fast_mamba", "epoch"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bodies", description=__doc__)
    parser.add_argument(
        "name",
        nargs="?",
        choices=names,
        default="steps",
        help="`steps` takes a minute, `fast` five, and the plain loop's `epoch` thirty",
    )
    parser.add_argument("--data", type=Path, default=DATA, help="see docs/performance.md")
    parser.add_argument("--perplexity", type=float, default=191.0, help="what `epoch` prints")
    parser.add_argument("--epochs", type=float, default=1.0, help="of the fast recipe")
    options = parser.parse_args()
    folder = options.data / "wikitext-2"
    if options.name == "steps":
        for preset in SHAPES:
            compare_steps(preset, folder)
    elif options.name == "epoch":
        perplexity = plain("perplexity_after_an_epoch", "transformer", folder)
        print(f"the plain loop's perplexity: {perplexity:.1f}")
    else:
        preset = "mamba" if options.name == "fast_mamba" else "transformer"
        compare_to_perplexity(preset, folder, options.epochs, options.perplexity)


if __name__ == "__main__":
    main()
