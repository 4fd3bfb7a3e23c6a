"""The benchmarks' audio and clocks."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
from scipy.io import wavfile

DATA = Path(os.environ.get("CEPMILL_DATA", "../shared/data")).resolve()
Table = Iterator[dict[str, object]]


@cache
def noisy_speech(rate_hz: int) -> np.ndarray:
    """Read speech in real noise at 9 dB. Clean speech would let the enhancers skip their work."""

    def joined(folder: str) -> np.ndarray:
        files = sorted((DATA / folder).rglob("*.flac"))
        return np.concatenate([soundfile.read(file, dtype="float32")[0] for file in files])

    speech = joined("read/test")
    noise = np.resize(joined("noise/test"), len(speech))
    mix = 0.5 * (speech + noise * (speech.std() / noise.std() * 10 ** (-9 / 20)))
    return mix if rate_hz == 16000 else soxr.resample(mix, 16000, rate_hz)


def clips(count: int, seconds: float, rate_hz: int = 16000) -> Iterator[np.ndarray]:
    """Cuts of the noisy speech, no two alike."""
    audio, length = noisy_speech(rate_hz), round(seconds * rate_hz)
    if length >= len(audio):
        yield from (np.resize(np.roll(audio, i), length) for i in range(count))
        return
    for start in np.random.default_rng(0).choice(len(audio) - length, count, replace=False):
        yield audio[start : start + length]


def write_clip(path: Path, clip: np.ndarray, rate_hz: int = 16000) -> None:
    """A 16-bit file. soundfile would sync each one to the disk, which a million files feel."""
    samples = (clip * 32767).astype(np.int16)
    if path.suffix == ".wav":
        wavfile.write(path, rate_hz, samples)
    else:
        soundfile.write(encoded := io.BytesIO(), samples, rate_hz, format=path.suffix[1:])
        path.write_bytes(encoded.getvalue())


def write_corpus(
    folder: Path, count: int, seconds: float, suffix: str = "wav", rate_hz: int = 16000
) -> Path:
    """16-bit files, a thousand to a subfolder."""
    for number, clip in enumerate(clips(count, seconds, rate_hz)):
        path = folder / f"{number // 1000:04}/{number:07}.{suffix}"
        if number % 1000 == 0:
            path.parent.mkdir(parents=True)
        write_clip(path, clip, rate_hz)
    os.sync()
    return folder


def clear(folder: Path) -> None:
    """Delete a folder, and let the disk catch up."""
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()


def best_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """The least time that each job took, over interleaved rounds."""
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            began = time.perf_counter()
            job()
            best[name] = min(best[name], time.perf_counter() - began)
    return best


class Process(NamedTuple):
    seconds: float
    peak_mb: int
    output: str
    processor_seconds: float


# A child's peak memory counts from its parent's, so a small process starts it and takes the time.
_LAUNCHER = """
import os, subprocess, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
figures = time.perf_counter() - began, usage.ru_maxrss // 1024, usage.ru_utime + usage.ru_stime
print(*figures, file=open(sys.argv[1], "w"))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def python(*arguments: object, **environment: str) -> Process:
    """Run a new Python process to its end."""
    with tempfile.NamedTemporaryFile("r") as figures:
        command = [sys.executable, "-c", _LAUNCHER, figures.name, sys.executable, *arguments]
        done = subprocess.run(
            [*map(str, command)], capture_output=True, text=True, env=os.environ | environment
        )
        if done.returncode:
            raise RuntimeError(done.stderr)
        seconds, peak_mb, busy = figures.read().split()
    return Process(float(seconds), int(peak_mb), done.stdout, float(busy))


def cepmill_process(*arguments: object, **environment: str) -> Process:
    """Run the command to its end."""
    return python("-m", "cepmill", *arguments, **environment)
