"""Times cepmill beside its peers, in one run: `python benchmarks/speed.py [SECTION...]`.

It prints the tables of docs/speed.md. Run it with nothing else running. `--scale 0.05` makes a
quick trial on less audio.
"""

import argparse
import os
import tempfile
from pathlib import Path

for library in ("OMP", "MKL", "OPENBLAS"):
    os.environ[f"{library}_NUM_THREADS"] = "1"  # for the peers; cepmill sees to its own

from timing import chores, corpora, fits, in_memory, jobs, kernels, reading, starting  # noqa: E402

SECTIONS = {
    "apply": in_memory.apply,
    "files": corpora.files,
    "jobs": jobs.jobs,
    "reads": reading.reads,
    "exports": reading.exports,
    "fits": fits.fits,
    "start": starting.start,
    "chores": chores.chores,
    "kernels": kernels.kernels,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the larger inputs")
    arguments = parser.parse_args()
    for name in arguments.sections or SECTIONS:
        print(f"\n{name}\n")
        with tempfile.TemporaryDirectory() as scratch:
            for number, row in enumerate(SECTIONS[name](Path(scratch), arguments.scale)):
                if number == 0:
                    print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
                print("| " + " | ".join(map(str, row.values())) + " |", flush=True)


if __name__ == "__main__":
    main()
