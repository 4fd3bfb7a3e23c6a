"""Sampling importance resampling (SIR): the four steps of the paper's section 2.1, compiled.

Particles are rows of noise spectra, held as departures from the noise's mean.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from cepmill.pipeline.spec import Array, Float32, Float64
from cepmill.stages.forward_backward import propagate
from cepmill.stages.jit import inline, kernel
from cepmill.stages.matrix import matmul
from cepmill.stages.particle.likelihood import IMPOSSIBLE, Speech, distances, expand, subtract
from cepmill.stages.particle.noise import Noise
from cepmill.stages.vector import (
    LANES,
    aligned_zeros,
    exp,
    fma,
    largest,
    load,
    load_first,
    log,
    maximum,
    minimum,
    padded,
    splat,
    store,
    store_first,
    total,
)

DRAWS = 1 << 14
"""Normal numbers are read from a table of this many, at a random place for each frame."""
SCORE_RANGE = 45.0
"""A log likelihood counts as at most this far below its frame's best."""


class Settings(NamedTuple):
    """Which filter to run."""

    soft: bool
    """The soft likelihood, or else the paper's."""
    direct: bool
    """Whether `Track.direct` is wanted, or else `Track.evidence`."""
    margin: float
    """Nats by which noise is kept below the observation. 0 gives equation 4's zero weight."""
    exponent: float
    """Likelihoods are raised to this."""


class Track(NamedTuple):
    """What the filter finds in each frame."""

    noise: Float32
    """(frames, bands): the particles' weighted mean."""
    evidence: Float32
    """(frames, components in strips): each component's likelihood, up to a factor a frame."""
    direct: Float32
    """(frames, bands): the clean speech of equations 7 and 11."""
    lost: Array
    """(frames,): where every weight vanished. The particles then go on as they are."""


def track(
    frames: Float32,
    speech: Speech,
    noise: Noise,
    start: Array,
    chances: Float64,
    settings: Settings,
) -> Track:
    """Filter (frames, bands) log spectra, from `start`: (particles, bands) around `noise.mean`.

    `chances` is (frames, 2), uniform in [0, 1). It places each frame's normal numbers and the comb
    that resamples it.
    """
    count, bands = start.shape
    particles = aligned_zeros((count, padded(bands)), np.float32)
    particles[:, :bands] = start
    evidence = aligned_zeros((len(frames), len(speech.weights)), np.float32)
    found = Track(np.empty_like(frames), evidence, frames.copy(), np.empty(len(frames), bool))
    _filter(frames, speech, noise, particles, normals(bands), chances, settings, found)
    return found


@cache
def normals(bands: int) -> Float32:
    """The table of normal numbers. Each particle reads `bands` + 1, after the one before it."""
    table = np.random.default_rng(0).standard_normal(DRAWS + padded(bands) + 1, np.float32)
    standard: Float32 = (table - table.mean()) / table.std()
    return standard


@kernel
def _filter(
    frames: Float32,
    speech: Speech,
    noise: Noise,
    particles: Float32,
    draws: Float32,
    chances: Float64,
    settings: Settings,
    found: Track,
) -> None:
    count, bands, components = len(particles), frames.shape[1], len(speech.weights)
    soft, margin, exponent = settings.soft, np.float32(settings.margin), settings.exponent
    survivors = np.empty((count, bands), np.float32)
    terms = np.empty((count, 2 * bands + 2), np.float32)
    table = aligned_zeros((2 * bands + 2, components), np.float32)
    scores = aligned_zeros((count, components), np.float32)
    weights, centre = np.empty(count, np.float32), np.empty(bands, np.float32)
    prior, belief = speech.weights.copy(), speech.weights.copy()
    active = np.empty(len(speech.transitions), np.int32)
    for t in range(len(frames)):
        frame, evidence = frames[t], found.evidence[t]
        # 1. Sample.
        if t:
            matmul(survivors, noise.feedback, particles)
            _disturb(particles, noise, draws, int(chances[t, 0] * DRAWS))
        # 2. Weigh.
        if soft:
            weights[:] = 1 / count
            _average(particles, 0, weights, centre)
            distances(particles, centre, terms)
            expand(frame, centre, speech, noise, True, table)
        else:
            subtract(frame, particles, noise, margin, settings.margin > 0, terms)
        matmul(terms, table if soft else speech.table, scores)
        found.lost[t] = not _weigh(scores, exponent, prior, weights, evidence)
        if soft:
            _advance(evidence, speech.transitions, active, belief, prior)
        # 3. Infer.
        _average(particles, 0, weights, centre)
        for d in range(bands):
            found.noise[t, d] = noise.mean[d] + centre[d]
        if settings.direct and not found.lost[t]:
            if soft:
                subtract(frame, particles, noise, margin, False, terms)
            _average(terms, bands, weights, found.direct[t])
        elif not soft:
            expand(frame, centre, speech, noise, False, table)
            _relative(table[2 * bands : 2 * bands + 1], exponent, evidence)
        # 4. Resample.
        _resample(particles, weights, chances[t, 1], survivors)


@inline
def _disturb(particles: Float32, noise: Noise, draws: Float32, place: int) -> None:
    """Add equation 2's innovation. The limits only matter if the feedback is unstable."""
    bands = len(noise.mean)
    for d in range(0, bands, LANES):
        own, common = load_first(noise.own, d, bands - d), load_first(noise.common, d, bands - d)
        for j in range(len(particles)):
            at = (place + j * (bands + 1)) & (DRAWS - 1)
            moved = fma(own, load(draws, at + 1 + d), load(particles, (j, d)))
            store(particles, (j, d), minimum(maximum(fma(common, draws[at], moved), -200), 200))


@inline
def _best(scores: Float32) -> np.float32:
    top = splat(IMPOSSIBLE)
    for i in range(0, scores.size, LANES):
        top = maximum(top, load(scores, (0, i)))
    best: np.float32 = largest(top)
    return best


@inline
def _relative(scores: Float32, exponent: float, likelihoods: Float32) -> None:
    best = _best(scores)
    for g in range(0, len(likelihoods), LANES):
        store(likelihoods, g, exp(maximum((load(scores, (0, g)) - best) * exponent, -SCORE_RANGE)))


@inline
def _weigh(
    scores: Float32, exponent: float, prior: Float32, weights: Float32, evidence: Float32
) -> bool:
    """Sum the likelihoods over components into `weights`, and over particles into `evidence`.

    If every weight vanishes, they are all made equal and the result is False.
    """
    best, whole = _best(scores), np.float32(0)
    for j in range(len(scores)):
        sums = splat(0)
        for g in range(0, len(prior), LANES):
            likelihood = exp(maximum((load(scores, (j, g)) - best) * exponent, -SCORE_RANGE))
            store(evidence, g, load(evidence, g) + likelihood)
            sums = fma(likelihood, load(prior, g), sums)
        weights[j] = total(sums)
        whole += weights[j]
    possible = bool(best > IMPOSSIBLE / 2)
    for j in range(len(scores)):
        weights[j] = weights[j] / whole if possible else 1 / len(scores)
    return possible


@inline
def _advance(
    evidence: Float32, transitions: Float32, active: Array, belief: Float32, prior: Float32
) -> None:
    """Move the probabilities of the speech components on to the next frame."""
    sums = splat(0)
    for g in range(0, len(prior), LANES):
        sums = fma(load(evidence, g), load(prior, g), sums)
    scale = 1 / total(sums)
    for g in range(0, len(prior), LANES):
        store(belief, g, load(evidence, g) * load(prior, g) * scale)
    propagate(belief, belief, transitions, active, prior)


@inline
def _average(rows: Float32, first: int, weights: Float32, out: Float32) -> None:
    """out = weights @ rows, over the columns from `first` on."""
    for d in range(0, len(out), LANES):
        sums = splat(0)
        for j in range(len(rows)):
            sums = fma(load_first(rows, (j, first + d), len(out) - d), weights[j], sums)
        store_first(out, d, sums, len(out) - d)


@inline
def _resample(particles: Float32, weights: Float32, chance: float, survivors: Float32) -> None:
    """Systematic resampling: a comb of evenly spaced teeth picks from the cumulative weights."""
    count, bands = survivors.shape
    source, reach = 0, weights[0] * count
    for j in range(count):
        while reach <= j + chance and source < count - 1:
            source += 1
            reach += weights[source] * count
        for d in range(0, bands, LANES):
            store_first(survivors, (j, d), load(particles, (source, d)), bands - d)


@kernel
def expected_shift(noise: Float32, posteriors: Float32, means: Float32) -> Float32:
    """Equation 10's sum: Σ_g posteriors[t, g] ln(1 + e^(noise[t] - means[g])), as (frames, bands).

    Components with a posterior under 0.001 are left out.
    """
    bands, shift = noise.shape[1], np.empty_like(noise)
    active = np.empty(len(means) + 1, np.uintp)
    for t in range(len(noise)):
        count = 0
        for g in range(len(means)):
            active[count] = g
            count += posteriors[t, g] > 1e-3
        for d in range(0, bands, LANES):
            level, sums = load_first(noise, (t, d), bands - d), splat(0)
            for i in range(count):
                gap = level - load_first(means, (active[i], d), bands - d)
                sums = fma(log(1 + exp(gap)), posteriors[t, active[i]], sums)
            store_first(shift, (t, d), sums, bands - d)
    return shift
