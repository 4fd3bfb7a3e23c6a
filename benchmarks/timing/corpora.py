"""Whole processes, from files to stored features."""

from pathlib import Path

from timing.common import Table, cepmill_process, clear, python, write_corpus

LHOTSE = """
import sys, lhotse
recordings = lhotse.RecordingSet.from_dir(sys.argv[1], "*." + sys.argv[2], num_jobs=1)
cuts = lhotse.CutSet.from_manifests(recordings).compute_and_store_features(
    lhotse.Fbank(), sys.argv[3], storage_type=lhotse.NumpyFilesWriter, progress_bar=False
)
cuts.to_file(sys.argv[3] + "/cuts.jsonl.gz")
"""


def files(scratch: Path, scale: float) -> Table:
    """Ten hours of files to stored log-Mel on one core, the better of two rounds."""
    out = scratch / "out"
    for suffix in ("wav", "flac"):
        for seconds in (3, 15, 3600):
            count = max(1, round(36000 * scale / seconds))
            corpus = write_corpus(scratch / "corpus", count, seconds, suffix)
            ours, theirs = [], []
            for _ in range(2):
                ours.append(cepmill_process("run", "fbank", corpus, "-o", out, "--jobs", 1))
                clear(out)
                theirs.append(python("-c", LHOTSE, corpus, suffix, out))
                clear(out)
            clear(corpus)
            yield {
                "Files": f"{count:,} {suffix.upper()} of {seconds} s",
                "cepmill": f"{min(ours).seconds:.1f} s, {min(ours).peak_mb:,} MB",
                "Lhotse": f"{min(theirs).seconds:.1f} s, {min(theirs).peak_mb:,} MB",
                "Ratio": f"**{min(theirs).seconds / min(ours).seconds:.1f}x**",
            }
