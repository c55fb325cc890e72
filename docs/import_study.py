"""Takes what `make replicate` has finished into study/, and rewrites claims.md's tables.

python docs/import_study.py runs/replicate
"""

import argparse
import shutil
from pathlib import Path

import generate_claims as claims
import numpy as np
import pandas as pd

import lm_dynamics
from lm_dynamics.cli.replicate_plan import PLAN
from lm_dynamics.core.tables import read_table, write_table
from lm_dynamics.pipeline.held_out import past_runs
from lm_dynamics.pipeline.probes.settings import SuiteSettings
from lm_dynamics.text.corpus import prepare_corpus

PROBES = SuiteSettings()
LONG_PASSAGE = 8192
BANDS = (0, 100, 1000, 10_000)  # the fewest occurrences in the training split


def finished_models(out):
    """Their entries in the plan. A model needs all its seeds, since each can change a verdict."""
    planned = read_table(out / PLAN) if (out / PLAN).is_file() else {}
    names = {about["study"] for about in planned.values()}
    if not (names and names <= {"architectures", "gpu"} and planned.keys() <= set(claims.MODELS)):
        raise SystemExit(f"{out} does not hold this page's study.\nName the out of make replicate.")
    whole = {}
    for model, about in planned.items():
        seeds = [(out / "statistics" / f"{run}.csv").is_file() for run in about["runs"]]
        print(f"{model}: {sum(seeds)} of {len(seeds)} seeds have finished")
        if all(seeds):
            whole[model] = about
    if not whole:
        raise SystemExit(f"No model in {out} has all its seeds.\nRun make replicate again.")
    return whole


def by_frequency(model, short=PROBES.passage_words, long=LONG_PASSAGE):
    """Both lengths score the same tokens: those that follow the warm-up of a short passage."""
    corpus = prepare_corpus(next(past_runs(model)).data, "word", model.vocabulary, model.tokenizer)
    ids = np.asarray(corpus.test.ids, np.int64)
    long = min(long, len(ids)) // short * short
    ids = ids[: len(ids) // long * long]
    is_known = ids != model.vocabulary.unknown_id
    is_scored = is_known & (np.arange(len(ids)) % short >= PROBES.warmup)
    bands = np.take(BANDS, np.digitize(corpus.token_counts[ids], BANDS) - 1)
    for length in (short, long):
        scores = model.network.score(ids.reshape(-1, length)).flatten().double().numpy()
        rows = pd.DataFrame({"length": length, "band": bands, "nats": scores})[is_scored]
        yield rows.groupby(["length", "band"], as_index=False)["nats"].mean()


def rare_words(out, plan):
    return pd.concat(
        rows.assign(model=model, run=run)
        for model in claims.TIMESCALE_PAIR
        for run in plan[model]["runs"]
        for rows in by_frequency(lm_dynamics.load(out / "runs" / run / "checkpoints/best.ckpt"))
    )


def take_statistics(out, study):
    """Other models of the same study stay. Those of another go, so that no page mixes two sizes."""
    taken = finished_models(out)
    names = {about["study"] for about in taken.values()}
    earlier = claims.imported(study)
    kept = {m: about for m, about in earlier.items() if m not in taken and about["study"] in names}
    if taken.keys() >= set(claims.TIMESCALE_PAIR):
        write_table(study / claims.RARE_WORDS, rare_words(out, taken))
    elif not kept.keys() >= set(claims.TIMESCALE_PAIR):
        (study / claims.RARE_WORDS).unlink(missing_ok=True)
    (statistics := study / "statistics").mkdir(parents=True, exist_ok=True)
    for run in (run for model in earlier.keys() - kept for run in earlier[model]["runs"]):
        (statistics / f"{run}.csv").unlink(missing_ok=True)
    for run in (run for about in taken.values() for run in about["runs"]):
        shutil.copy(out / "statistics" / f"{run}.csv", statistics)
    plan = kept | taken
    write_table(study / PLAN, {model: plan[model] for model in claims.MODELS if model in plan})
    for done, models in {"Imported": taken, "Kept": kept, "Removed": earlier.keys() - plan}.items():
        print(f"{done}: {', '.join(sorted(models)) or 'none'}")


def main(out, page=claims.PAGE):
    take_statistics(out, page.with_name("study"))
    claims.write(page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    main(parser.parse_args().out)
