"""The network, written once for numpy (use) and torch (training).

It works on pairs of frames. A small convolution, shared by all frequencies, finds local patterns
such as harmonics and onsets. Gated convolutions over time then see the whole spectrum and about
0.4 s either side, and means over the block tell them what the noise and the talker are like. The
gains draw on both paths.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from scipy.special import expit

from cepmill.pipeline.spec import Array, Float32
from cepmill.stages.mask.spectra import BANDS
from cepmill.stages.matrix import transform
from cepmill.stages.vector import aligned_copy

_WIDTH = 160
_DILATIONS = (1, 2, 4, 1, 8, 2)
_GROUPS, _GROUP = 20, 4  # the local path sees the bands in this many groups of this size
_CHANNELS = 32

LAYERS = {
    "frames": (_WIDTH, 2 * BANDS),
    "summary": (_WIDTH, 2 * BANDS),
    "local_in": (_CHANNELS, 9 * 3 * _GROUP),
    "gather": (_WIDTH, _GROUPS * _CHANNELS),
    **{f"gate{n}": (2 * _WIDTH, 3 * _WIDTH) for n in range(len(_DILATIONS))},
    **{f"mix{n}": (_WIDTH, _WIDTH) for n in range(len(_DILATIONS))},
    **{f"mean{n}": (_WIDTH, _WIDTH) for n in range(1, len(_DILATIONS), 2)},
    "scatter": (_GROUPS * _CHANNELS, _WIDTH),
    "local": (_CHANNELS, 9 * _CHANNELS),
    "out": (2 * BANDS, _WIDTH),
    "out_local": (2 * _GROUP, _CHANNELS),
}
"""Each layer's outputs and inputs. A convolution's inputs run over time, frequency and channel."""


class Layers(Protocol):
    """What the network asks of an array library. Values are (batch, time, frequency, channels)."""

    def dense(self, name: str, x: Any) -> Any:
        """An affine map of the channels."""

    def convolve(self, name: str, x: Any, across: int, dilation: int) -> Any:
        """An affine map of 3 times and `across` frequencies, with zeros past the edges."""

    def normalise(self, x: Any) -> Any:
        """Mean 0 and variance 1 over the channels."""

    def rectify(self, x: Any) -> Any:
        """max(x, 0)."""


def random_weights(rng: np.random.Generator) -> dict[str, Float32]:
    """Weights to start training from."""
    return {
        name: rng.uniform(-1, 1, (ins + 1, outs)).astype(np.float32) / ins**0.5
        for name, (outs, ins) in LAYERS.items()
    }


def inputs(power: Float32) -> tuple[Float32, Float32, Float32]:
    """The network's three inputs for (batch, an even number of frames, bands) powers.

    Each band is measured from the middle of its mean and its pauses, so no gain changes them.
    """
    batch, pairs = len(power), power.shape[1] // 2
    power = power / (power.mean((1, 2), keepdims=True) + 1e-30) + 1e-8
    level = np.log(power).reshape(batch, pairs, 2, BANDS)
    quiet = np.sort(np.maximum(level[:, :, 0], level[:, :, 1]), axis=1)[:, int(0.15 * pairs)]
    loud = np.log(power.mean(1))
    frames = (level - (quiet + loud)[:, None, None] / 2) / 2
    contrast, colour = (loud - quiet) / 2 - 1, 0.3 * (loud - loud.mean(1, keepdims=True))
    rows = np.broadcast_arrays(frames[:, :, 0], frames[:, :, 1], contrast[:, None])
    local = np.concatenate([row.reshape(batch, pairs, _GROUPS, _GROUP) for row in rows], -1)
    return frames.reshape(batch, pairs, 1, -1), np.hstack([contrast, colour])[:, None, None], local


def logits(layers: Layers, frames: Any, summary: Any, local: Any) -> Any:
    """(batch, frames, bands) log odds of the amplitude gains, from `inputs`."""
    batch, pairs = frames.shape[:2]
    local = layers.rectify(layers.convolve("local_in", local, 3, 1))
    state = layers.dense("frames", frames) + layers.dense("summary", summary)
    state = state + layers.dense("gather", local.reshape(batch, pairs, 1, -1))
    for n, dilation in enumerate(_DILATIONS):
        both = layers.convolve(f"gate{n}", layers.normalise(state), 1, dilation)
        gated = layers.rectify(both[..., :_WIDTH]) * both[..., _WIDTH:]
        state = state + layers.dense(f"mix{n}", gated)
        if n % 2:
            state = state + layers.dense(f"mean{n}", gated.mean(1)[:, None])
    scattered = layers.dense("scatter", state).reshape(local.shape)
    local = layers.rectify(layers.convolve("local", local, 3, 1) + scattered)
    detail = layers.dense("out_local", local).reshape(batch, pairs, _GROUPS, 2, _GROUP)
    shape = batch, 2 * pairs, BANDS
    return layers.dense("out", state).reshape(shape) + detail.swapaxes(2, 3).reshape(shape)


class Network:
    """The network in numpy. Each of `weights` is (inputs + 1, outputs), with the bias last."""

    def __init__(self, weights: Mapping[str, Array]):
        self.weights = {name: aligned_copy(layer) for name, layer in weights.items()}
        self._filters: dict[str, Float32] = {}

    def gains(self, power: Float32) -> Float32:
        """(frames, bands) amplitude gains from 0 to 1, for a few seconds of band powers."""
        even = np.concatenate([power, power[-1:]]) if len(power) % 2 else power
        return np.asarray(expit(logits(self, *inputs(even[None]))[0, : len(power)]))

    def dense(self, name: str, x: Array) -> Array:
        weights = self.weights[name]
        out = transform(x.reshape(-1, x.shape[-1]), weights[:-1])
        out += weights[-1]
        return np.reshape(out, (*x.shape[:-1], -1))

    def convolve(self, name: str, x: Array, across: int, dilation: int) -> Array:
        if across == 1:
            return self._convolve_in_time(name, x, dilation)
        batch, times, places, channels = x.shape
        padded = np.zeros((batch, times + 2 * dilation, places + across - 1, channels), x.dtype)
        padded[:, dilation:-dilation, across // 2 : across // 2 + places] = x
        b, t, f, c = padded.strides
        shape = batch, times, places, 3, across * channels
        patches = np.ndarray(shape, x.dtype, padded, strides=(b, t, f, t * dilation, c))
        return self.dense(name, patches.reshape(batch, times, places, -1))

    def _convolve_in_time(self, name: str, x: Array, dilation: int) -> Array:
        """Winograd's F(2, 3), which gives two neighbouring outputs for four products, not six."""
        if name not in self._filters:
            a, b, c = np.split(self.weights[name][:-1], 3)
            self._filters[name] = aligned_copy(np.stack([a, (a + b + c) / 2, (a - b + c) / 2, c]))
        batch, times, places, channels = x.shape
        pairs = -(-times // (2 * dilation))
        padded = np.zeros((batch, 2 * (pairs + 1) * dilation, places, channels), x.dtype)
        padded[:, dilation : dilation + times] = x
        even, odd = padded.reshape(batch, pairs + 1, 2, -1).transpose(2, 0, 1, 3)
        a, b, c, d = even[:, :-1], odd[:, :-1], even[:, 1:], odd[:, 1:]
        first, plus, minus, last = (
            transform(mix.reshape(-1, channels), taps)
            for mix, taps in zip((a - c, b + c, c - b, b - d), self._filters[name], strict=True)
        )
        plus += self.weights[name][-1]
        both = [y.reshape(batch, pairs, -1) for y in (first + plus + minus, plus - minus - last)]
        return np.concatenate(both, 2).reshape(batch, 2 * pairs * dilation, places, -1)[:, :times]

    def normalise(self, x: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        centred /= np.sqrt(np.vecdot(centred, centred)[..., None] / x.shape[-1] + 1e-5)
        return np.asarray(centred)

    def rectify(self, x: Array) -> Array:
        return x.clip(0, np.inf)  # three times as fast as `maximum` with a scalar
