"""Two workers against one, as whole processes, on a corpus that takes one a minute or more."""

import csv
import math
import os
from functools import cache, partial
from pathlib import Path

import cepmill
from cepmill.builtin import recipe_files
from timing.common import DATA, Process, Table, cepmill_process, clear, write_corpus

LEAST_SECONDS = 60
MARGIN = 1.12
OTHER_FILES = [("mfcc", 1, "wav"), ("fbank", 3, "wav"), ("pf", 15, "flac"), ("pf", 3600, "flac")]
"""Beside every recipe on FLAC of 3 s: a recipe, its files' seconds and their kind."""


def jobs(scratch: Path, scale: float) -> Table:
    """Each pair of runs is made once. `pf` is then rerun after a change to a late step."""
    cases = [(name, 3, "flac") for name in recipe_files()] + OTHER_FILES
    chosen = os.environ.get("CEPMILL_RECIPES", "").split() or recipe_files()
    for name, seconds, suffix in (case for case in cases if case[0] in chosen):
        corpora = {"train": DATA / "an4/test"} if name == "pf-lda" else {}
        recipe = scratch / f"{name}.cepmill"
        cepmill.fit(name, corpora=corpora).save(recipe, overwrite=True)
        run = partial(_run, recipe, _files(scratch, seconds, suffix))

        # Grow the corpus until one job takes long enough. The first run also compiles.
        rows, wanted = math.ceil(300 / seconds), LEAST_SECONDS * scale
        run(rows, 1)
        while (one := run(rows, 1)).seconds < wanted:
            rows = math.ceil(rows * min(MARGIN * wanted / max(one.seconds - 0.7, 0.1), 15))
        late = ""
        if name == "pf":
            again = run(rows, 1, "--set", "cepstra.count=13", afresh=False).seconds
            late = f"{again:.1f} s, **{one.seconds / again:.0f}x**"
        two = run(rows, 2)
        yield {
            "Recipe": f"`{name}`",
            "Files": f"{rows:,} {suffix.upper()} of {seconds} s",
            "`--jobs 1`": f"{one.seconds:.1f} s",
            "`--jobs 2`": f"{two.seconds:.1f} s",
            "Cores busy": f"{two.processor_seconds / two.seconds:.2f}",
            "Ratio": f"**{one.seconds / two.seconds:.2f}x**",
            "Late rerun": late,
        }


@cache
def _files(scratch: Path, seconds: int, suffix: str) -> list[Path]:
    folder = write_corpus(
        scratch / f"{suffix}{seconds}", min(math.ceil(3000 / seconds), 1000), seconds, suffix
    )
    return sorted(folder.glob(f"0000/*.{suffix}"))


def _run(
    recipe: Path, files: list[Path], rows: int, workers: int, *more: str, afresh: bool = True
) -> Process:
    """A table lists the files over and over, each time through another link to their folder.

    In a new store each path is then read, decoded and computed.
    """
    scratch, folder = recipe.parent, files[0].parent
    links, table, store = scratch / "links", scratch / "table.csv", scratch / "store"
    if afresh:
        clear(links)
        links.mkdir()
        for number in range(math.ceil(rows / len(files))):
            (links / str(number)).symlink_to(folder)
        paths = (f"links/{row // len(files)}/{files[row % len(files)].name}" for row in range(rows))
        with table.open("w", newline="") as file:
            csv.writer(file).writerows([("id", "path"), *enumerate(paths)])
        clear(store)
    return cepmill_process("run", recipe, table, "-o", store, "--jobs", workers, *more)
