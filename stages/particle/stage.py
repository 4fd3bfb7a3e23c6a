"""The `particle_filter` stage: finds the noise in each stretch of a recording and takes it out."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from cepmill.pipeline.spec import Float32, LogSpectrum
from cepmill.pipeline.stage import Context, Stage
from cepmill.stages.forward_backward import forward_backward
from cepmill.stages.gmm import GmmModel
from cepmill.stages.particle.likelihood import lay_out
from cepmill.stages.particle.noise import Estimate, slow_process, whole_process
from cepmill.stages.particle.noise_model import NoiseModel
from cepmill.stages.particle.sir import Settings, expected_shift, track
from cepmill.stages.particle.spans import read_spans
from cepmill.stages.particle.stretches import steady, switched
from cepmill.stages.scene import moving_average, scenes


def attenuation(
    frames: Float32,
    speech: GmmModel,
    noise: Estimate,
    settings: Settings,
    rng: np.random.Generator,
) -> Float32:
    """How far the noise has raised each value of (frames, bands), a log spectrum without gain.

    That is y minus equation 7, by `direct` (equation 11) or `vts` (equation 10) inference. `vts` is
    evaluated once a frame, at the particles' mean. Under the soft likelihood the speech components
    form a Markov chain, and their posteriors draw on later frames too.
    """
    process = (slow_process if settings.soft else whole_process)(noise)
    chances = rng.random((len(frames), 2))
    found = track(frames, lay_out(speech), process, noise.start, chances, settings)
    if settings.direct:
        return frames - found.direct
    evidence = found.evidence[:, : len(speech.weights)]
    if settings.soft:
        posteriors = forward_backward(np.log(evidence), speech.weights, speech.chain)
    else:
        posteriors = evidence * speech.weights.astype(np.float32)
        posteriors *= ~found.lost[:, None] / posteriors.sum(1, keepdims=True)
    return expected_shift(found.noise, posteriors, speech.means.astype(np.float32))


class ParticleFilter(Stage):
    """Take additive noise out of a log spectrum, by Kraft and Wölfel's particle filter.

    The input is any log power spectrum, of any width. `speech` is a `gmm` of clean speech. The
    noise is learned from the pauses of every few seconds, and `noise`, a `noise_model`, adds what
    is known of it beforehand. Clean speech and digital silence pass unchanged.
    """

    cache: ClassVar[bool] = True

    likelihood: Literal["soft", "paper"] = "soft"
    """`paper` is equation 4, where a particle must guess the frame's exact noise. With `soft` it
    carries the noise's slow part, and the rest is integrated out."""
    inference: Literal["vts", "direct"] = "vts"
    """How clean speech follows from the noise: by equation 10 (`vts`) or 11 (`direct`)."""
    particles: int = Field(16, ge=1, le=10_000)
    """The number of noise hypotheses. The paper's likelihood needs about 64."""
    independent_bands: float = Field(3.0, gt=0)
    """Neighbouring bands say much the same, so a frame's likelihood counts as that of this many.
    The input's width or more leaves it as in the paper."""
    margin: float = Field(0.2, ge=0, le=10)
    """How far, in nats, the paper's likelihood and `direct` keep the noise below the observation.
    At 0, a particle that exceeds it in any band gets equation 4's zero weight."""
    smooth_ms: float = Field(0.0, ge=0, le=1000)
    """The length of a moving average over the attenuation. It steadies the paper's likelihood."""
    clean_db: float = 33.0
    """Speech that stands this far above its pauses passes unchanged."""
    spans: str | None = Field(None, min_length=1)
    """A corpus field that says which of the model's noises sound when: a list of `[start_s, end_s,
    name]`, or its JSON text. Where spans overlap, the noises add. Without it, all of them sound
    throughout."""

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.spans,) if self.spans else ()

    @property
    def random(self) -> bool:
        return True

    def apply(
        self,
        log_power: LogSpectrum,
        speech: GmmModel,
        noise: NoiseModel | None = None,
        *,
        context: Context,
    ) -> Float32:
        spec, rng, enhanced = context.spec, context.rng(log_power), log_power.copy()
        exponent = min(self.independent_bands / log_power.shape[1], 1.0)
        settings = Settings(
            self.likelihood == "soft", self.inference == "direct", self.margin, exponent
        )
        smooth = round(self.smooth_ms / 1000 / spec.frame_shift)
        schedule = None
        if self.spans:
            schedule = read_spans(context.fields.get(self.spans), len(log_power), spec)
        for scene in scenes(log_power, spec):
            if schedule:
                stretches = switched(scene, schedule, noise, spec, self.particles, rng)
            else:
                stretches = steady(scene, noise, self.particles, rng)
            for rows, estimate, snr_db in stretches:
                if snr_db <= self.clean_db:
                    shift = attenuation(scene.frames[rows], speech, estimate, settings, rng)
                    enhanced[scene.rows[rows]] -= moving_average(shift, smooth)
        return enhanced
