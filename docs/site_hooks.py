"""For `make docs`: the README is the site's home page, and the files that pages link to join it."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for path in [
        ROOT / "LICENSE",
        ROOT / "CITATION.cff",
        ROOT / "CHANGELOG.md",
        *ROOT.glob("examples/*.*"),
    ]:
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    """Links are written for the repository, whose root and docs/ are one folder in the site."""
    return re.sub(r"\]\((docs|\.\.)/", "](", markdown)
