"""The Kalman filter for autoregressive (AR) speech in AR noise.

This is Krishnan et al.'s filter, equations 3 to 12, in a reduced form. The noise is exactly the
observation minus the speech, so its samples need not be in the state: the paper's singular filter
equals a regular one over the last p + 1 speech samples.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import carray

from cepmill.pipeline.spec import Array, Float32
from cepmill.stages.framing import as_samples, cut, frame_buffer, put_frames
from cepmill.stages.jit import inline, kernel
from cepmill.stages.vector import (
    LANES,
    Vector,
    aligned_empty,
    aligned_zeros,
    fma,
    largest,
    load,
    load_first,
    maximum,
    padded,
    splat,
    stack_floats,
    store,
)

_RUN = 32
"""The most frames that a lane takes in one block."""
_WARM_UP = 2
"""The frames over which a lane's starting state is guessed."""
_SEAM, _SEAM_FOR_MOMENTS = 2e-5, 5e-4
"""How far that guess may be from the true state, as a share of the peak."""


class ArModels(NamedTuple):
    """An autoregressive model for each frame: equation 2."""

    polynomials: Array
    """(frames, order + 1): 1 and then the negated predictor coefficients."""
    variances: Array
    """(frames,): the variance of the excitation."""


def kalman_filter(samples: Float32, speech: ArModels, noise: ArModels, hop: int) -> Float32:
    """(samples,): the estimate of the speech, where frame i's models hold from sample i * hop.

    Each sample's estimate has seen the p samples after it, which the state holds anyway. Both
    models have the order p, and their variances must not both be zero.
    """
    order = speech.polynomials.shape[1] - 1
    estimate = np.empty(len(samples) + order, np.float32)
    for first, lanes, _ in _blocks(samples, speech, noise, hop, len(estimate), 0):
        _join_lanes(lanes, block := frame_buffer(LANES, len(lanes)))
        target = estimate[first * hop :][: block.size]
        target[:] = block.ravel()[: len(target)]
    return estimate[order:]


def kalman_moments(
    samples: Float32, speech: ArModels, noise: ArModels, hop: int, of_noise: bool = False
) -> Array:
    """The E step, equation 14: each frame's mean of E{s[t - i] s[t - j]}, given y up to t.

    The shape is (1, frames, pairs), with the pairs in the order of `np.tril_indices(order + 1)`.
    With `of_noise` it is (2, frames, pairs), and the second part is the same for the noise.
    """
    blocks = _blocks(samples, speech, noise, hop, len(samples), 1 + of_noise)
    none = np.empty((1 + of_noise, 0, math.comb(speech.polynomials.shape[1] + 1, 2)))
    return np.concatenate([none, *(moments for _, _, moments in blocks)], axis=1)


@kernel
def peak(samples: Float32) -> float:
    """The greatest magnitude of contiguous samples."""
    top = splat(0)
    for n in range(0, len(samples), LANES):
        top = maximum(top, abs(load_first(samples, n, min(len(samples) - n, LANES))))
    return float(largest(top))


def _blocks(
    samples: Float32, speech: ArModels, noise: ArModels, hop: int, length: int, sources: int
) -> Iterator[tuple[int, Float32, Array]]:
    """Filter `length` samples. Yield each block's first frame, estimate in lanes and moments."""
    order, frames = speech.polynomials.shape[1] - 1, math.ceil(length / hop)
    if order < 1 or noise.polynomials.shape != speech.polynomials.shape:
        raise ValueError("speech and noise need the same frames and the same order, of 1 or more")
    scale = np.float32(peak(as_samples(samples)) or 1)  # keeps the covariances in float32's range
    power = float(scale) ** 2
    state = np.zeros((order + 2, order + 1), np.float32)
    for first in range(0, frames, _RUN * LANES):
        count = min(frames - first, _RUN * LANES)
        run = math.ceil(count / LANES)

        # Each lane takes `run` frames in a row, after the `order` samples that precede them.
        flat = np.zeros(order + LANES * run * hop + LANES, np.float32)
        start = first * hop - order
        part = samples[max(start, 0) : start + len(flat)]
        np.divide(part, scale, out=flat[max(-start, 0) :][: len(part)])
        observed = aligned_empty((padded(order + run * hop), LANES), np.float32)
        cut(flat, 0, run * hop, order + run * hop, observed)

        rows = first + np.arange(LANES * run).reshape(LANES, run)
        models = aligned_empty((run, 2, order + 1, LANES), np.float32)
        for source, (polynomials, variances) in enumerate((speech, noise)):
            models[:, source] = -polynomials.take(rows, 0, mode="clip").transpose(1, 2, 0)
            models[:, source, 0] = variances.take(rows, mode="clip").T.astype(float) / power

        estimate, sums, state = _solve(observed[: order + run * hop], models, state, sources)
        moments = sums.transpose(1, 3, 0, 2).reshape(sources, LANES * run, sums.shape[2])
        estimate *= scale
        yield first, estimate, moments[:, :count].astype(float) * (power / hop)


@kernel
def _join_lanes(lanes: Float32, rows: Float32) -> None:
    put_frames(lanes, rows, 0)


def _solve(
    observed: Float32, models: Float32, start: Float32, sources: int
) -> tuple[Float32, Float32, Float32]:
    """Run the lanes as if one followed another. Returns the estimate, sums and last state.

    A lane starts where the one before it ends, which is not yet known. The filter forgets fast,
    so a short warm-up gives that state. Should it prove wrong, the pass is repeated from the
    states that it found; each repeat makes at least one more lane exact.
    """
    run, order = len(models), models.shape[2] - 1
    estimate = aligned_empty((padded(len(observed)), LANES), np.float32)[: len(observed) - order]
    sums = aligned_empty((run, sources, (order + 1) * (order + 2) // 2, LANES), np.float32)
    states, advance = aligned_zeros((*start.shape, LANES), np.float32), _advance(order)
    advance(observed, models, max(run - _WARM_UP, 0), states, estimate, sums[:, :0].copy())
    for _ in range(LANES):
        guess = states[..., :-1].copy()
        states[..., 0], states[..., 1:], sums[:] = start, guess, 0
        advance(observed, models, 0, states, estimate, sums)
        if np.abs(states[-1, :, :-1] - guess[-1]).max() <= (
            _SEAM_FOR_MOMENTS if sources else _SEAM
        ):
            break
    return estimate, sums, states[..., -1]


@inline
def _row(lanes: Float32, n: int) -> Vector:
    """`load(lanes, n)`, without multiplying by a width that the compiler does not know."""
    return load(lanes, (0, LANES * n))


@inline
def _copy(source: Float32, target: Float32) -> None:
    for i in range(0, source.size, LANES):
        store(target, (0, 0, i), load(source, (0, 0, i)))


@inline
def _add_moments(order: int, values: Float32, state: Float32, sums: Float32) -> None:
    pair = 0
    for i in range(order + 1):
        value = load(values, i)
        for j in range(i + 1):
            moment = fma(value, load(values, j), load(state, (i, j)))
            store(sums, (0, LANES * pair), _row(sums, pair) + moment)
            pair += 1


@cache
def _advance(p: int) -> Callable[..., None]:
    """The kernel for order p. With the order a constant, its loops unroll."""
    room, whole = (p + 1) * LANES, (p + 2) * (p + 1) * LANES

    @kernel
    def advance(
        y: Float32, models: Float32, first: int, kept: Float32, out: Float32, sums: Float32
    ) -> None:
        """Filter from frame `first` on, in every lane.

        `kept[:-1]` is the covariance P and `kept[-1]` the mean x, newest sample first. A model is
        its variance and then its coefficients: alpha for the speech, beta for the noise.
        """
        # On the stack, every address but those in `y` is a constant.
        state, shape = carray(stack_floats(whole), (p + 2, p + 1, LANES)), (p + 1, LANES)
        alpha, beta = carray(stack_floats(room), shape), carray(stack_floats(room), shape)
        d, v = carray(stack_floats(room), shape), carray(stack_floats(room), shape)
        w, u = carray(stack_floats(room), shape), carray(stack_floats(room), shape)
        hop, x = len(out) // len(models), state[p + 1]
        _copy(kept, state)
        for frame in range(first, len(models)):
            speech_variance, noise_variance = load(models, (frame, 0)), load(models, (frame, 1))
            for i in range(p):
                store(alpha, i, load(models, (frame, 0, i + 1)))
                store(beta, i, load(models, (frame, 1, i + 1)))
                store(d, i, load(alpha, i) - load(beta, i))
            for t in range(frame * hop, (frame + 1) * hop):
                # With d = alpha - beta: w = P d, u = P alpha, and the predictions of both sources.
                spread, cross = speech_variance + noise_variance, speech_variance
                speech = noise = splat(0)
                for i in range(p):
                    w_i = u_i = splat(0)
                    for j in range(p):
                        entry = load(state, (i, j))
                        w_i, u_i = fma(entry, load(d, j), w_i), fma(entry, load(alpha, j), u_i)
                    store(w, i, w_i)
                    store(u, i, u_i)
                    spread, cross = fma(load(d, i), w_i, spread), fma(load(alpha, i), w_i, cross)
                    speech = fma(load(alpha, i), load(x, i), speech)
                    noise = fma(load(beta, i), _row(y, t + p - 1 - i) - load(x, i), noise)

                # The gain is cross / spread for the new sample and w / spread for the older ones,
                # which all move down by one place.
                inverse, innovation = 1 / spread, _row(y, t + p) - speech - noise
                gain = cross * inverse
                corner = (1 - gain) * (1 - gain) * speech_variance + gain * gain * noise_variance
                for i in range(p - 1, -1, -1):
                    k_i = load(w, i) * inverse
                    store(x, i + 1, fma(k_i, innovation, load(x, i)))
                    for j in range(p):
                        store(state, (i + 1, j + 1), load(state, (i, j)) - k_i * load(w, j))
                    store(u, i, load(u, i) - gain * load(w, i))
                for i in range(p):
                    store(state, (i + 1, 0), load(u, i))
                    store(state, (0, i + 1), load(u, i))
                    corner = fma(load(alpha, i) - gain * load(d, i), load(u, i), corner)
                store(state, (0, 0), corner)
                store(x, 0, fma(gain, innovation, speech))
                store(out, t, load(x, p))

                for source in range(sums.shape[1]):
                    for i in range(p + 1):
                        store(v, i, _row(y, t + p - i) - load(x, i) if source else load(x, i))
                    _add_moments(p, v, state, sums[frame, source])
        _copy(state, kept)

    return advance
