"""Log-Mel spectra and log energy in Kaldi's, Lhotse's and ETSI's conventions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, model_validator

from cepmill.pipeline.spec import Float32, Kind, Spec, Waveform
from cepmill.pipeline.stage import Context, Stage
from cepmill.stages.framing import Framing, Window, as_samples, window
from cepmill.stages.jit import kernel
from cepmill.stages.mel import etsi_weights, kaldi_weights
from cepmill.stages.spectrum import Analysis, Bank, log_bands, log_energy

_INT16 = 32768.0
_LOG_EPSILON = math.log(2**-23)


@dataclass(frozen=True)
class _Convention:
    scale: float
    floor: float
    energy_floor: float
    defaults: Mapping[str, Any] = field(default_factory=dict)


_CONVENTIONS = {
    "kaldi": _Convention(_INT16, _LOG_EPSILON, _LOG_EPSILON),
    "lhotse": _Convention(
        1.0, _LOG_EPSILON, math.log(1e-10), {"bands": 80, "high_hz": -400.0, "snip_edges": False}
    ),
    "etsi": _Convention(_INT16, -50.0, -50.0, {"window": "hamming", "low_hz": 64.0}),
}


@kernel
def remove_offset(samples: Float32, settle: int) -> Float32:
    """ETSI's offset compensation, y[n] = x[n] - x[n - 1] + 0.999 y[n - 1], from rest.

    Unlike the standard's, the filter returns to rest after `settle` zeros in a row. Its tail would
    otherwise keep digital silence off the floor for seconds.
    """
    out = np.empty(len(samples), np.float32)
    before = step = pole = y = older = 0.0
    zeros = 0
    for n in range(len(samples)):
        x = np.float64(samples[n])
        zeros = zeros + 1 if x == 0 else 0
        now = 0.999 if zeros <= settle else 0.0
        # Written in terms of y[n - 2], two samples are under way at once.
        y, older = now * pole * older + (now * step + (x - before)), y
        out[n], step, pole, before = y, x - before, now, x
    return out


class _Framed(Stage):
    cache: ClassVar[bool] = True

    convention: Literal["kaldi", "lhotse", "etsi"] = "kaldi"
    """Whose numbers to give. It sets the sample scale, the floor and other parameters' defaults."""
    window_ms: float = Field(25.0, gt=0, le=1000)
    """The length of a frame."""
    hop_ms: float = Field(10.0, gt=0, le=1000)
    """The time from one frame to the next."""
    snip_edges: bool = True
    """Keep only whole frames. Otherwise mirror the ends and give a frame a hop, as Lhotse does."""
    dither: float = Field(0.0, ge=0, le=32768)
    """The standard deviation of seeded noise added to the samples, in steps of 16-bit audio."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        convention = isinstance(given, dict) and _CONVENTIONS.get(str(given.get("convention")))
        if not convention:
            return given
        return {k: v for k, v in convention.defaults.items() if k in cls.model_fields} | given

    @property
    def random(self) -> bool:
        return self.dither > 0

    def _prepare(self, wave: Float32, framing: Framing, context: Context) -> Float32:
        if self.dither:
            noise = context.rng(wave).standard_normal(len(wave), np.float32)
            noise *= self.dither / _INT16
            wave = np.add(noise, wave, out=noise)
        return (
            remove_offset(as_samples(wave), framing.length) if self.convention == "etsi" else wave
        )


class LogMel(_Framed):
    """The natural log of each frame's Mel filter bank outputs.

    `kaldi` is Kaldi's compute-fbank-feats without dither, `lhotse` is Lhotse's Fbank, and `etsi`
    is ETSI ES 201 108, which sums magnitudes where the others sum power.
    """

    bands: int = Field(23, ge=1, le=1024)
    """The number of Mel filters. Lhotse's default is 80."""
    low_hz: float = Field(20.0, ge=0)
    """The lower edge of the first filter. ETSI's default is 64."""
    high_hz: float = 0.0
    """The upper edge of the last; if not positive, from half the rate. Lhotse's default is -400."""
    preemphasis: float = Field(0.97, ge=0, le=1)
    """The share of each sample that is subtracted from the next."""
    window: Window = "povey"
    """The window's shape. ETSI's default is hamming."""

    def describe(self, wave: Spec) -> Spec:
        framing = _plan(self, wave.rate_hz)[0].framing
        floor = _CONVENTIONS[self.convention].floor
        return framing.describe(wave, Kind.LOG_SPECTRUM, self.bands, floor)

    def apply(self, wave: Waveform, context: Context) -> Float32:
        analysis, bank = _plan(self, context.spec.rate_hz)
        wave = self._prepare(wave, analysis.framing, context)
        floor = _CONVENTIONS[self.convention].floor
        return log_bands(wave, analysis, bank, floor, magnitude=self.convention == "etsi")


class LogEnergy(_Framed):
    """The natural log of each frame's energy, before pre-emphasis and the window.

    Give it the convention and framing of the `logmel` step that it goes with.
    """

    def describe(self, wave: Spec) -> Spec:
        floor = _CONVENTIONS[self.convention].energy_floor
        return _framing(self, wave.rate_hz).describe(wave, Kind.FEATURES, 1, floor)

    def apply(self, wave: Waveform, context: Context) -> Float32:
        framing, convention = _framing(self, context.spec.rate_hz), _CONVENTIONS[self.convention]
        return log_energy(
            self._prepare(wave, framing, context),
            framing,
            convention.energy_floor,
            scale=convention.scale,
            isolate=self.convention != "etsi",
        )


@lru_cache(maxsize=256)
def _framing(stage: _Framed, rate_hz: int) -> Framing:
    return Framing.from_ms(rate_hz, stage.window_ms, stage.hop_ms, stage.snip_edges)


@lru_cache(maxsize=256)
def _plan(stage: LogMel, rate_hz: int) -> tuple[Analysis, Bank]:
    high_hz = stage.high_hz if stage.high_hz > 0 else rate_hz / 2 + stage.high_hz
    if not stage.low_hz < high_hz <= rate_hz / 2:
        raise ValueError(
            f"the filters would run from {stage.low_hz:g} to {high_hz:g} Hz: low_hz must be below"
            f" high_hz, and that at most half the sample rate, {rate_hz / 2:g} Hz"
        )
    framing, etsi = _framing(stage, rate_hz), stage.convention == "etsi"
    scaled = _CONVENTIONS[stage.convention].scale * window(stage.window, framing.length)
    analysis = Analysis(framing, scaled, preemphasis=stage.preemphasis, isolate=not etsi)
    weights = etsi_weights if etsi else kaldi_weights
    return analysis, Bank(weights(stage.bands, analysis.size, rate_hz, stage.low_hz, high_hz))
