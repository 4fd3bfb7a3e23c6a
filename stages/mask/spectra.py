"""The mask's view of a 16 kHz waveform: short-time spectra, their band powers, and the way back."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from cepmill.pipeline.spec import Array, Float32
from cepmill.stages.matrix import transform
from cepmill.stages.mel import hz_to_mel

RATE_HZ = 16000
HOP = 160
WINDOW = 400
FFT_SIZE = 512
BANDS = 80

_BINS_HZ = np.fft.rfftfreq(FFT_SIZE, 1 / RATE_HZ)
_HOPS_A_FRAME = 3
_ANALYSIS = np.hanning(WINDOW + 2)[1:-1].astype(np.float32)
_PADDED = np.pad(_ANALYSIS, (0, _HOPS_A_FRAME * HOP - WINDOW)).reshape(_HOPS_A_FRAME, HOP)
_SYNTHESIS = _PADDED / (_PADDED**2).sum(0)

LEAD = (_HOPS_A_FRAME - 1) * HOP
"""The samples at the start of a signal that too few frames cover for them to be rebuilt."""


def triangles(places: Array, count: int) -> Float32:
    """(len(places), count) weights of overlapping triangles that span the places 0 to 1."""
    distance = np.abs(places[:, None] * (count + 1) - np.arange(1, count + 1))
    return np.asarray(np.maximum(1 - distance, 0), np.float32)


def _mel_places(hz: Array) -> Array:
    low, high = hz_to_mel([20, RATE_HZ / 2])
    return np.asarray((hz_to_mel(hz) - low) / (high - low))


@cache
def band_weights(warp: float = 1.0) -> Float32:
    """(bins, bands) Mel filters that each sum to 1. Frequencies appear `warp` times higher."""
    top = RATE_HZ / 2
    heard_hz = np.interp(_BINS_HZ, [0, 0.6 * top, top], [0, 0.6 * top * warp, top])
    weights = triangles(_mel_places(heard_hz), BANDS)
    return np.asarray(weights / weights.sum(0))


@cache
def _spread() -> Float32:
    """(bands, bins): linear interpolation from the bands' centres."""
    places = np.clip(_mel_places(_BINS_HZ), 1 / (BANDS + 1), BANDS / (BANDS + 1))
    return np.ascontiguousarray(triangles(places, BANDS).T)


def analyse(samples: Float32, hop: int = HOP) -> Array:
    """(frames, bins) complex spectra of every whole 25 ms Hann window."""
    frames = sliding_window_view(samples, WINDOW)[::hop]
    padded = np.zeros((len(frames), FFT_SIZE), np.float32)
    np.multiply(frames, _ANALYSIS, out=padded[:, :WINDOW])
    return np.asarray(fft.rfft(padded))


def band_power(spectra: Array, warp: float = 1.0) -> Float32:
    """(frames, bands) mean power in each Mel band."""
    return transform(spectra.real**2 + spectra.imag**2, band_weights(warp))


def synthesise(spectra: Array, gains: Float32) -> Float32:
    """Weighted overlap-add of `spectra` under (frames, bands) amplitude gains.

    With gains of 1 the result is the analysed signal from sample `LEAD` to `frames * HOP`.
    """
    frames = fft.irfft(spectra * transform(gains, _spread()))[:, : _HOPS_A_FRAME * HOP]
    parts = frames.reshape(-1, _HOPS_A_FRAME, HOP) * _SYNTHESIS
    return np.ravel(parts[2:, 0] + parts[1:-1, 1] + parts[:-2, 2])
