"""The short-time view that both modes share: 20 ms hops, their spectra and their AR models."""

from functools import cache

import numpy as np

from cepmill.pipeline.spec import Array, Float32, Float64, Kind, Spec
from cepmill.stages.framing import Framing, as_samples
from cepmill.stages.kalman import ArModels, peak
from cepmill.stages.levinson import levinson
from cepmill.stages.matrix import matmul, transform
from cepmill.stages.mel import hz_to_mel, kaldi_weights, mel_edges
from cepmill.stages.spectrum import Analysis, Bank, log_bands, power_spectrum

MAX_ORDER = 64
MAX_RATE_HZ = 48_000
_LOW_HZ = 64.0


def default_order(rate_hz: int) -> int:
    """The order of the AR models: 10 at 8 kHz, as in the paper, and 16 at 16 kHz."""
    return round(4 + 0.75 * rate_hz / 1000)


class Hops:
    """32 ms Hann windows centred on hops of 20 ms, at one sample rate. Get one from `hops_at`."""

    def __init__(self, rate_hz: int):
        if not 4000 <= rate_hz <= MAX_RATE_HZ:
            raise ValueError(f"the Kalman filter works at 4 to 48 kHz, not at {rate_hz} Hz")
        framing = Framing.from_ms(rate_hz, 32, 20, snip_edges=False)
        window = np.hanning(framing.length + 2)[1:-1]
        self._analysis = analysis = Analysis(framing, window / np.linalg.norm(window))
        self.hop, self.window = framing.hop, framing.length
        # One width in Mel at every rate: 18 bands at 8 kHz and 24 at 16 kHz.
        bands = round(float(hz_to_mel(rate_hz / 2) - hz_to_mel(_LOW_HZ)) / 108) - 1
        self.spec = Spec(Kind.LOG_SPECTRUM, rate_hz, framing.hop, bands)

        # The bands count for less below 400 Hz, so that rumble does not pass for the speech level.
        centres = mel_edges(bands, _LOW_HZ, rate_hz / 2)[1:-1]
        tilt = centres**2 / (centres**2 + 400.0**2)
        weights = kaldi_weights(bands, analysis.size, rate_hz, _LOW_HZ, rate_hz / 2)
        self._bank = Bank(weights * (tilt / weights.sum(1))[:, None])
        self.log_tilt = np.log(tilt).astype(np.float32)
        """(bands,): what `log_bands` adds to the log of a band's mean power."""

        bins = np.arange(analysis.bins)
        ramps = [np.interp(bins * rate_hz / analysis.size, centres, row) for row in np.eye(bands)]
        self._ramps = np.array(ramps, np.float32)
        angles = 2 * np.pi / analysis.size * np.outer(bins, np.arange(MAX_ORDER + 1))
        self._cosines = np.cos(angles) * 2 / analysis.size
        self._cosines[[0, -1]] /= 2

    def power(self, samples: Float32) -> Float32:
        """(hops, bins): the power spectrum. White noise gives its variance in each bin."""
        return power_spectrum(samples, self._analysis)

    def log_bands(self, samples: Float32) -> Float32:
        """(hops, bands): ln of the power in Mel bands, at most 130 dB below the peak."""
        floor = 2 * np.log(max(peak(as_samples(samples)), 1e-12)) - 30
        return log_bands(samples, self._analysis, self._bank, float(floor))

    def to_bins(self, bands: Float32) -> Float32:
        """(hops, bins): values at the bands' centres, joined by straight lines."""
        return transform(bands, self._ramps)

    def autocorrelations(self, power: Array, order: int) -> Float64:
        """(hops, order + 1), from (hops, bins) of power."""
        if order > MAX_ORDER:
            raise ValueError(f"the AR models' order can be at most {MAX_ORDER}, not {order}")
        lags = np.empty((len(power), order + 1))
        matmul(power, self._cosines[:, : order + 1].copy(), lags)
        lags[:, 0] *= 1 + 1e-7  # keeps a pure tone's model stable
        return lags

    def ar_models(self, power: Array, order: int, gain: float = 1.0) -> ArModels:
        """The AR model of each row of (hops, bins) of power, times `gain`."""
        polynomials, variances = levinson(self.autocorrelations(power, order))
        return ArModels(polynomials, variances * gain)


@cache
def hops_at(rate_hz: int) -> Hops:
    """The analysis for a sample rate, built once."""
    return Hops(rate_hz)
