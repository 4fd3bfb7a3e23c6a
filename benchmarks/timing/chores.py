"""Everything else that a user waits for, at a usual size and at ten times that."""

import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import cepmill
from timing.common import DATA, Table, best_seconds, clips, write_corpus


class Floor(cepmill.Stage):
    """A user's stage."""

    def apply(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)


def chores(scratch: Path, scale: float) -> Table:
    """Seconds through the Python API: the better of two rounds, after a small one that compiles."""
    best: list[dict[str, float]] = [{}, {}, {}]
    for column in (0, 1, 2, 1, 2):
        for name, job in _work(scratch / "work", (0.05, scale, 10 * scale)[column]):
            spent = best_seconds({name: job}, 1)[name]
            best[column][name] = min(spent, best[column].get(name, spent))
        shutil.rmtree(scratch / "work")
    for name, usual in best[1].items():
        yield {"Work": name, "Usual": f"{usual:.2f} s", "Ten times": f"{best[2][name]:.2f} s"}


def _work(folder: Path, size: float) -> Iterator[tuple[str, Callable[[], object]]]:
    corpus, store = write_corpus(folder / "corpus", round(1200 * size), 3), folder / "store"
    run = partial(cepmill.run, corpus=corpus, store=store, name="run", jobs=1)
    yield "`run mvdr`, 1 h of 3 s files", partial(run, "mvdr")
    yield "The same again", partial(run, "mvdr")
    yield (
        "`plan` of a change",
        lambda: cepmill.plan("mvdr", corpus, store, set={"cepstra.count": 9}),
    )
    yield "A user's stage on top", partial(run, cepmill.Recipe.load("mvdr").then("floor", Floor))
    yield "`report`", lambda: cepmill.open(store).report(folder / "report.html")
    yield "`store verify`", partial(cepmill.store.verify, store)
    yield "`store gc --yes`", partial(cepmill.store.gc, store, yes=True)

    rows = range(round(100_000 * size))
    manifests = {
        "wav.scp": (f"u{i} /audio/{i}.wav" for i in rows),
        "table.csv": ["id,path,speaker", *(f"u{i},/audio/{i}.wav,s{i % 99}" for i in rows)],
        "table.jsonl": (json.dumps({"id": f"u{i}", "path": f"/audio/{i}.wav"}) for i in rows),
    }
    for name, lines in manifests.items():
        (folder / name).write_text("\n".join(lines))
        yield f"Reading `{name}`, 100,000 rows", partial(cepmill.load_corpus, folder / name)

    resample = cepmill.Recipe.load("fbank").to("wave").apply
    for rate_hz in (44100, 48000):
        audio = list(clips(round(240 * size), 15, rate_hz))
        name = f"Resampling 1 h from {rate_hz / 1000:g} kHz"
        yield name, lambda xs=audio, hz=rate_hz: [len(resample(x, hz)) for x in xs]

    evaluate = partial(
        cepmill.evaluate,
        "mvdr",
        DATA / "digits/an4_train",
        DATA / "digits/an4_test",
        folder / "evaluated",
        noise=DATA / "noise/test",
        snr_db=np.linspace(20, 0, max(1, round(2 * size))).tolist(),
        jobs=1,
    )
    yield "`evaluate mvdr`: digits, 12 noises, 2 SNRs", evaluate
