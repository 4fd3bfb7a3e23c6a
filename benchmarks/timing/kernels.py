"""How far each kernel is from what the CPU's arithmetic, or the decoder, allows."""

import math
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import soxr

import cepmill
from cepmill.stages.forward_backward import NEGLIGIBLE, forward_backward
from cepmill.stages.jit import kernel
from cepmill.stages.mask.network import LAYERS
from cepmill.stages.resample import resample
from cepmill.stages.vector import LANES, TILE, aligned_copy, fma, load, store
from timing.common import Table, best_seconds, clips, write_corpus

ROUNDS = 200
SPINS = 20_000
ELEMENTARY = 10
"""The multiply-adds in an exp or a log."""


def _spectrum(analysis) -> float:
    """Pre-emphasis, the window, a split-radix real FFT and the squares."""
    size = analysis.size
    return 2 * analysis.framing.length + size * (math.log2(size) - 2) + 2 * analysis.bins


def _power(samples, analysis) -> float:
    return analysis.framing.count(len(samples)) * _spectrum(analysis)


def _log_mel(samples, analysis, bank, *_) -> float:
    each = _spectrum(analysis) + len(bank.weights) + ELEMENTARY * bank.bands
    return analysis.framing.count(len(samples)) * each


def _envelope(samples, plan) -> float:
    """Two products, Levinson's recursion and Musicus' sums are in float64, and so count twice."""
    wide = plan.to_lags.size + plan.to_bins.size + 2 * len(plan.to_lags) ** 2
    each = _spectrum(plan.analysis) + 2 * wide + ELEMENTARY * len(plan.to_bins)
    return plan.analysis.framing.count(len(samples)) * each


def _particles(frames, speech, noise, start, *_) -> float:
    """Each particle's move, scores and their exps, and the expansion of each component."""
    (particles, bands), components = start.shape, len(speech.weights)
    scores = particles * (bands**2 + components * (2 * bands + 2 + ELEMENTARY))
    return len(frames) * (scores + components * bands * 2 * ELEMENTARY)


def _posteriors(scores, start, speech, noise) -> float:
    """Two passes over the states whose final posterior counts; an exp and a noise step for all."""
    followed = (forward_backward(scores.copy(), start, speech, noise) > NEGLIGIBLE).sum()
    return 2 * followed * len(speech.onward) + scores.size * (ELEMENTARY + 2 * scores.shape[1] + 6)


def _scores(rows, means, *_) -> float:
    noises, dims, count = means.shape
    return noises * count * math.comb(dims + 2, 2) * (len(rows) + dims)


def _filter(samples, speech, *_) -> float:
    """Two products with the covariance, the update of its triangle, and the mean's."""
    order = speech.polynomials.shape[1] - 1
    return len(samples) * (2.5 * order**2 + 9 * order)


def _e_step(samples, speech, *_) -> float:
    return _filter(samples, speech) + len(samples) * math.comb(speech.polynomials.shape[1] + 1, 2)


def _search(rows, table) -> float:
    return len(rows) * table.size


def _network(power, _) -> float:
    """The local layers run in 20 places, the gates need 2/3 of their products, the means none."""
    shares = {"local": 20, "out_local": 20, "gate": 2 / 3, "mean": 0, "summary": 0}
    each = (
        next((share for start, share in shares.items() if name.startswith(start)), 1) * ins * outs
        for name, (outs, ins) in LAYERS.items()
    )
    return len(power) / 2 * sum(each)


KERNELS = [
    ("Power spectrum", "cckf-paper", 16000, "cckf.hops.power_spectrum", _power),
    ("Log-Mel", "fbank", 16000, "logmel.log_bands", _log_mel),
    ("MVDR envelope", "mvdr", 16000, "mvdr.log_envelope", _envelope),
    ("Particle filter, soft", "pf", 16000, "particle.stage.track", _particles),
    ("Particle filter, the paper's", "pf-paper", 16000, "particle.stage.track", _particles),
    ("Gaussian scores", "cckf", 8000, "cckf.soft.noisy_scores", _scores),
    ("Forward-backward", "cckf", 8000, "cckf.soft.forward_backward", _posteriors),
    ("Kalman filter, order 10", "cckf", 8000, "cckf.soft.kalman_filter", _filter),
    ("Kalman filter, order 16", "cckf", 16000, "cckf.soft.kalman_filter", _filter),
    ("Kalman E step, order 10", "cckf-paper", 8000, "cckf.paper.kalman_moments", _e_step),
    ("Codebook search", "cckf-paper", 8000, "cckf.codebook.least_products", _search),
    ("Mask network", "robust", 16000, "mask.suppress._gains", _network),
]


def kernels(scratch: Path, scale: float) -> Table:
    """Each kernel on what its recipe gives it for 5 s of audio, with the Python around it."""
    for label, name, rate_hz, where, count in KERNELS:
        recipe = cepmill.Recipe.load(name).set({"wave.rate_hz": rate_hz})
        apply = partial(recipe.apply, next(clips(1, 5, rate_hz)), rate_hz)
        function, arguments, keywords = _last_call(where, apply)
        spent, rate = float("inf"), 0.0
        for _ in range(ROUNDS):
            fresh = aligned_copy(arguments[0])  # a kernel may overwrite it
            began = time.perf_counter()
            function(fresh, *arguments[1:], **keywords)
            spent, rate = min(spent, time.perf_counter() - began), max(rate, _peak_rate())
        work = count(*arguments)
        yield _row(label, spent, work / rate, f"{work / 1e6:.1f} M at {rate / 1e9:.0f} G a second")

    folder = write_corpus(scratch / "corpus", 100, 5, "flac")
    corpus, files = cepmill.load_corpus(folder), sorted(folder.rglob("*.flac"))
    samples = next(clips(1, 5, 44100))
    pairs = {
        ("Reading FLAC", "soundfile's decoding", len(files)): (
            lambda: [len(block) for each in corpus.read() for block in each.audio.blocks],
            lambda: [len(soundfile.read(file, dtype="int16")[0]) for file in files],
        ),
        ("Resampling from 44.1 kHz", "soxr", 1): (
            lambda: resample([samples], 44100, 16000),
            lambda: soxr.resample(samples, 44100, 16000),
        ),
    }
    for (label, bound, calls), (ours, bare) in pairs.items():
        spent = best_seconds({"ours": ours, "bare": bare}, 20)
        yield _row(label, spent["ours"] / calls, spent["bare"] / calls, bound)


def _row(label: str, seconds: float, least: float, bound: str) -> dict[str, object]:
    times = {"Time": f"{seconds * 1e6:,.0f} µs", "Over its bound": f"{seconds / least:.1f}"}
    return {"Kernel": label, "Bound": bound} | times


def _last_call(where: str, job: Callable[[], object]) -> tuple[Callable, tuple, dict]:
    """The function at this place in `cepmill.stages`, and what `job` last passed to it."""
    path, name = where.rsplit(".", 1)
    function, calls = getattr(module := import_module(f"cepmill.stages.{path}"), name), []

    def spy(first, *others, **keywords):
        calls.append((function, (aligned_copy(first), *others), keywords))
        return function(first, *others, **keywords)

    with mock.patch.object(module, name, spy):
        job()
    return calls[-1]


def _peak_rate() -> float:
    """float32 multiply-adds a second, with nothing to load and nothing to wait for."""
    values = np.full((2, LANES), 0.5, np.float32)
    return SPINS * 6 * TILE / best_seconds({"": partial(_spin, values)}, 1)[""]


@kernel
def _spin(values: np.ndarray) -> None:
    """As many independent sums as `matmul` has."""
    v = load(values, 0)
    a, b, c, d, e, f = v, v + 1, v + 2, v + 3, v + 4, v + 5
    g, h, i, j, k, m = v + 6, v + 7, v + 8, v + 9, v + 10, v + 11
    for _ in range(SPINS):
        a, b, c, d = fma(a, v, v), fma(b, v, v), fma(c, v, v), fma(d, v, v)
        e, f, g, h = fma(e, v, v), fma(f, v, v), fma(g, v, v), fma(h, v, v)
        i, j, k, m = fma(i, v, v), fma(j, v, v), fma(k, v, v), fma(m, v, v)
    store(values, 1, a + b + c + d + e + f + (g + h + i + j + k + m if TILE > LANES else v))
