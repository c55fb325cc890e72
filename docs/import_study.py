"""Takes what `make replicate` has finished into study/, and rewrites claims.md's tables.

python docs/import_study.py runs/replicate
"""

import argparse
import shutil
from pathlib import Path

import generate_claims as claims

from lm_dynamics.cli.replicate_plan import PLAN
from lm_dynamics.core.tables import read_table, write_table


def take_statistics(out, study):
    """A model is taken only once all its seeds have finished, since each can change a verdict."""
    planned = read_table(out / PLAN) if (out / PLAN).is_file() else {}
    names = {about["study"] for about in planned.values()}
    if not (names and names <= {"architectures", "gpu"} and planned.keys() <= set(claims.MODELS)):
        raise SystemExit(f"{out} does not hold this page's study.\nName the out of make replicate.")
    imported = {m: about for m, about in claims.imported(study).items() if about["study"] in names}
    for model, about in planned.items():
        files = [out / "statistics" / f"{name}.csv" for name in about["runs"]]
        finished = [path for path in files if path.is_file()]
        if is_whole := finished == files:
            for path in list(study.glob(f"statistics/{model}-*.csv")):
                path.unlink()
            for path in finished:
                shutil.copy(path, study / "statistics")
            imported[model] = about
        print(f"{model}: {len(finished)} of {len(files)} seeds{', imported' * is_whole}")
    if imported:
        write_table(study / PLAN, imported)


def main(out, page=claims.PAGE):
    take_statistics(out, page.with_name("study"))
    claims.write(page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    main(parser.parse_args().out)
