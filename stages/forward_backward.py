"""State posteriors of a hidden Markov chain, or of a speech chain and a noise chain at once."""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from cepmill.pipeline.spec import Array, Float32
from cepmill.stages.jit import inline, kernel
from cepmill.stages.vector import (
    LANES,
    aligned_empty,
    bits,
    exp,
    fma,
    largest,
    load,
    load_first,
    maximum,
    splat,
    store,
    total,
)

NEGLIGIBLE = 1e-4
"""A state this improbable is not followed further, which saves most of the work."""
SCORE_RANGE = 30.0
"""A log score counts as at most this far below its frame's best."""
STRIP = 4 * LANES
"""States are padded to a multiple of this, and summed this many at a time."""
_TINY = 1e-15  # keeps every state possible, and products clear of slow denormal numbers


class Chain(NamedTuple):
    """A Markov chain's transitions and their transpose, `in_strips`."""

    onward: Float32
    back: Float32

    @classmethod
    def of(cls, transitions: Array) -> "Chain":
        """Row i of `transitions` is the distribution of the state after i."""
        return cls(in_strips(transitions), in_strips(transitions.T))


def forward_backward(
    scores: Array, start: Array, speech: Chain, noise: Chain | None = None
) -> Float32:
    """Each state's probability in each frame, given all the frames. It has the shape of `scores`.

    For one chain, `scores` is (frames, states) of log likelihoods and `start` is (states,). For two
    independent chains, `scores` is (frames, noise states, states) and `start` is (noise states,
    states). `scores` may be overwritten. Memory follows it, so pass a long recording in scenes.
    """
    if not len(scores):
        return np.zeros(scores.shape, np.float32)
    noise = noise or Chain.of(np.ones((1, 1)))
    whole = in_strips(scores, -np.inf) if scores.shape[-1] % STRIP else scores
    likelihoods = np.require(whole, np.float32, ["C", "W"]).reshape(
        len(scores), len(noise.onward), -1
    )
    posteriors = aligned_empty(likelihoods.shape, np.float32)
    prior = in_strips(start).reshape(len(noise.onward), -1)
    _forward(likelihoods, prior, speech.onward, noise.onward, posteriors)
    _backward(likelihoods, speech.back, noise.back, posteriors)
    return np.ascontiguousarray(posteriors[..., : len(speech.onward)]).reshape(scores.shape)


def in_strips(values: Array, fill: float = 0.0) -> Float32:
    """An aligned float32 copy whose last axis is padded to whole strips."""
    *rest, count = values.shape
    copy: Float32 = aligned_empty((*rest, -(-count // STRIP) * STRIP), np.float32)
    copy[..., :count], copy[..., count:] = values, fill
    return copy


@inline
def propagate(
    mass: Float32, belief: Float32, transitions: Float32, active: Array, out: Float32
) -> None:
    """out = mass @ transitions, without the states whose `belief` is negligible.

    All are `in_strips`. `active` is scratch: an integer for each state.
    """
    least, count = min(NEGLIGIBLE, 0.02 / len(transitions)), 0
    for h in range(0, len(transitions), STRIP):
        found = np.uint64(0)
        for i in range(0, STRIP, LANES):
            mask = load_first(belief, h + i, len(transitions) - h - i) > least
            found |= bits(mask) << np.uint64(i)
        while found:
            active[count] = h + np.intp(trailing_zeros(found))
            count, found = count + 1, found & (found - np.uint64(1))
    for h in range(0, len(out), STRIP):
        a = b = c = d = splat(0)
        for i in range(count):
            g = active[i]
            weight = splat(mass[np.uintp(g)])
            a = fma(weight, load(transitions, (g, h)), a)
            b = fma(weight, load(transitions, (g, h + LANES)), b)
            c = fma(weight, load(transitions, (g, h + 2 * LANES)), c)
            d = fma(weight, load(transitions, (g, h + 3 * LANES)), d)
        store(out, h, a)
        store(out, h + LANES, b)
        store(out, h + 2 * LANES, c)
        store(out, h + 3 * LANES, d)


@kernel
def _forward(
    scores: Float32, prior: Float32, speech: Float32, noise: Float32, filtered: Float32
) -> None:
    """Fill `filtered`, and turn `scores` into likelihoods relative to each frame's best."""
    moved, active = aligned_empty(prior.shape, np.float32), np.empty(len(speech), np.int32)
    for t in range(len(scores)):
        frame, top = scores[t], splat(-np.inf)
        for i in range(0, frame.size, LANES):
            top = maximum(top, load(frame, (0, i)))
        best = largest(top)
        for i in range(0, frame.size, LANES):
            store(frame, (0, i), exp(maximum(load(frame, (0, i)) - best, -SCORE_RANGE)))
        _normalised_product(prior, frame, filtered[t])
        _step(filtered[t], filtered[t], speech, noise, active, moved, prior)


@kernel
def _backward(likelihoods: Float32, speech: Float32, noise: Float32, posteriors: Float32) -> None:
    """Turn filtered probabilities into smoothed ones. The transitions come transposed."""
    room = aligned_empty((3, *posteriors.shape[1:]), np.float32)
    future, message, moved, active = room[0], room[1], room[2], np.empty(len(speech), np.int32)
    for i in range(0, future.size, LANES):
        store(future, (0, i), splat(1))
    for t in range(len(likelihoods) - 1, 0, -1):
        _normalised_product(future, likelihoods[t], message)
        _step(message, posteriors[t], speech, noise, active, moved, future)
        _normalised_product(future, posteriors[t - 1], posteriors[t - 1])


@inline
def _normalised_product(a: Float32, b: Float32, out: Float32) -> None:
    sums = splat(0)
    for i in range(0, out.size, LANES):
        product = (load(a, (0, i)) + _TINY) * load(b, (0, i))
        store(out, (0, i), product)
        sums += product
    scale = 1 / total(sums)
    for i in range(0, out.size, LANES):
        store(out, (0, i), maximum(load(out, (0, i)) * scale, _TINY))


@inline
def _step(
    mass: Float32,
    belief: Float32,
    speech: Float32,
    noise: Float32,
    active: Array,
    moved: Float32,
    out: Float32,
) -> None:
    """out = noiseᵀ @ mass @ speech, one chain after the other."""
    for k in range(len(mass)):
        propagate(mass[k], belief[k], speech, active, moved[k])
    for m in range(len(mass)):
        for h in range(0, out.shape[1], LANES):
            sums = splat(0)
            for k in range(len(mass)):
                sums = fma(load(moved, (k, h)), noise[k, m], sums)
            store(out, (m, h), sums)
