"""The soft mode: a posterior over states of speech and noise steers one pass of the Kalman filter.

This extends the paper. Its codebook holds spectra with their level, and each frame weighs all the
entries instead of choosing one.
"""

import math
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from cepmill.pipeline.spec import Array, Float32, Spec, Waveform
from cepmill.pipeline.stage import Context, Stage
from cepmill.stages.cckf.gaussians import noisy_scores
from cepmill.stages.cckf.hops import MAX_ORDER, default_order, hops_at
from cepmill.stages.cckf.recording import BYPASS_DB, filter_recording
from cepmill.stages.cckf.states import NoiseStates, SpeechStates
from cepmill.stages.forward_backward import Chain, forward_backward
from cepmill.stages.kalman import kalman_filter
from cepmill.stages.matrix import transform
from cepmill.stages.mixture import monomials, projection
from cepmill.stages.scene import Scene
from cepmill.stages.vts import add_noise

_PHASE = 0.05
_SWITCH = 0.05
"""The chance in each frame that the noise leaves the state of the pauses, or returns to it."""
_SLACK = 1.0
"""By how many nats a band may fall short of the speech model before the channel is blamed."""
_EM_SCALE = 0.3
"""The `score_scale` of the adaptation. Diagonal covariances overstate the evidence more."""


class Surroundings(NamedTuple):
    """What a scene adds to clean speech, as (bands,) in nats."""

    channel: Float32
    noise_mean: Float32
    noise_variance: Float32


def enhance_softly(
    samples: Float32,
    rate_hz: int,
    speech: SpeechStates,
    noise: NoiseStates | None = None,
    *,
    order: int | None = None,
    adaptations: int = 1,
    score_scale: float = 0.6,
    max_attenuation_db: float = 60.0,
    bypass_db: float = BYPASS_DB,
) -> Float32:
    """(samples,): the speech in the samples. `Cckf` describes the parameters."""
    hops, p = hops_at(rate_hz), order or default_order(rate_hz)

    def filter_scene(own: Float32, scene: Scene, span: slice) -> Float32:
        around = first_guess(scene, speech)
        for _ in range(adaptations):
            around = adapt(scene.frames, speech, around)
        shift, expected = explain(scene, speech, noise, around, score_scale)

        # The filter's gain is the speech model's share of the total. With the square root of the
        # speech's true share, the output has the speech's power, which a recogniser prefers.
        gain = np.exp(hops.to_bins(-0.5 * shift[span]))
        np.clip(gain, 10 ** (-max_attenuation_db / 20), 0.995, out=gain)
        total = np.exp(hops.to_bins((expected[span] + scene.frames[span]) / 2 - hops.log_tilt))
        total += 1e-3 * total.mean(1, keepdims=True)  # sharper models would upset float32
        level, y = math.exp(scene.level), own[span.start * hops.hop : span.stop * hops.hop]
        wanted, unwanted = (hops.ar_models(g * total, p, level) for g in (gain, 1 - gain))
        return kalman_filter(y, wanted, unwanted, hops.hop)

    return filter_recording(samples, hops, filter_scene, bypass_db)


def first_guess(scene: Scene, speech: SpeechStates) -> Surroundings:
    """The noise from the pauses, and a flat channel wherever the recording allows one.

    Noise only adds power. So a band that stays far below the model's loud frames was cut by the
    channel, as on a telephone line.
    """
    frames, quiet = scene.frames, scene.frames[scene.pauses]
    loud = frames[np.argsort(frames.sum(1), kind="stable")[-max(len(frames) // 5, 1) :]].mean(0)
    channel = np.minimum(loud - speech.loud + _SLACK, 0)
    return Surroundings(channel, quiet.mean(0), quiet.var(0) + 0.05)


def adapt(frames: Float32, speech: SpeechStates, around: Surroundings) -> Surroundings:
    """One damped step of EM on the channel and the noise, with diagonal covariances."""
    channel, mean, variance = around
    means, bands = speech.lanes[0] + channel[:, None], frames.shape[1]  # (bands, states)
    [shift], [share], [variances] = add_noise(
        means, speech.lanes[1], mean[None], variance[None], _PHASE
    )
    means += shift
    terms = monomials(frames[::3])
    scores = _EM_SCALE * transform(terms, projection(means.T, variances.T).T)
    scores += np.log(speech.weights)
    posteriors = np.exp(np.maximum(scores - scores.max(1, keepdims=True), -25))
    sums = transform(terms.T * (3 / posteriors.sum(1)), posteriors)

    counts, totals = sums[-1], sums[bands:-1]
    errors = totals - counts * means
    squares = sums[:bands] - means * (totals + errors)
    rest = 1 - share
    to_noise, to_speech = rest / variances, share / variances
    evidence = (rest * to_noise) @ counts + 5
    mean = mean + (np.vecdot(to_noise, errors) / evidence).clip(-1, 1)
    variance = variance * ((np.vecdot(to_noise**2, squares) + 5) / evidence).clip(0.5, 2)
    pull, evidence = np.vecdot(to_speech, errors), (share * to_speech) @ counts
    common = min(max(float(pull.sum() / (evidence.sum() + 5)), -1), 1)
    channel = channel + common + ((pull - evidence * common) / (evidence + 30)).clip(-1, 1)
    return Surroundings(channel, mean, variance)


def explain(
    scene: Scene,
    speech: SpeechStates,
    noise: NoiseStates | None,
    around: Surroundings,
    score_scale: float,
) -> tuple[Float32, Float32]:
    """By how much the noise raises each frame, and the frame as the states predict it.

    Both are (frames, bands) in nats: means under the posterior over pairs of a speech state and a
    noise state.
    """
    start, noise_means, noise_covariances, moves = _noise_chain(scene, noise, around)
    means, variances, covariances = speech.lanes
    centre = scene.frames.mean(0)  # scoring around it keeps float32 exact enough
    clean = means + (around.channel - centre)[:, None]
    noise_variances = noise_covariances.diagonal(0, 1, 2)
    noisy = add_noise(clean, variances, noise_means - centre, noise_variances, _PHASE)
    rows, mixed = scene.frames - centre, clean + noisy.shift
    scores = noisy_scores(rows, mixed, covariances, noisy, noise_covariances, score_scale)
    frames, bands = scene.frames.shape
    posteriors = forward_backward(
        scores, np.outer(start, speech.weights), speech.chain, Chain.of(moves)
    )
    both = np.concatenate([noisy.shift, mixed], axis=1).transpose(0, 2, 1).reshape(-1, 2 * bands)
    expected = transform(posteriors.reshape(frames, -1), both)
    return expected[:, :bands], expected[:, bands:] + centre


def _noise_chain(
    scene: Scene, noise: NoiseStates | None, around: Surroundings
) -> tuple[Array, Float32, Float32, Array]:
    """The start, means, covariances and transitions of the noise. State 0 is the pauses."""
    quiet = scene.frames[scene.pauses]
    quiet = quiet - quiet.mean(0)
    # The pauses give the correlations, drawn towards none; `around` gives the variances.
    scaled = quiet * np.sqrt(around.noise_variance / ((quiet * quiet).sum(0) + 0.05 * len(quiet)))
    own = 0.8 * scaled.T @ scaled
    np.fill_diagonal(own, around.noise_variance)
    if noise is None:
        return np.ones(1), around.noise_mean[None], own[None], np.ones((1, 1))
    moves = np.empty((len(noise.weights) + 1,) * 2)
    moves[0, 0], moves[0, 1:] = 1 - _SWITCH, _SWITCH * noise.weights
    moves[1:, 0], moves[1:, 1:] = _SWITCH, (1 - _SWITCH) * noise.transitions
    means = np.concatenate([around.noise_mean[None], around.noise_mean + noise.means])
    start = np.concatenate([[1], noise.weights]) / 2
    return start, means, np.concatenate([own[None], noise.covariances]), moves


class Cckf(Stage):
    """The Kalman filter in its soft mode, from waveform to waveform. It also serves as a denoiser.

    It learns the noise and the channel from each few seconds of the recording, and weighs the
    states of the `speech` model in each 20 ms frame. A `noise` model lets the noise swell and fade
    while someone speaks.
    """

    cache: ClassVar[bool] = True

    order: int | None = Field(None, ge=1, le=MAX_ORDER)
    """The order of the AR models. By default it is 10 at 8 kHz and 16 at 16 kHz."""
    adaptations: int = Field(1, ge=0, le=20)
    """Steps of EM that fit the noise and the channel to each stretch of the recording."""
    score_scale: float = Field(0.6, gt=0, le=1)
    """The factor on the log likelihoods. A lower one spreads the posterior over more states."""
    max_attenuation_db: float = Field(60, ge=1, le=80)
    """The most by which any frequency is turned down."""
    bypass_db: float = Field(BYPASS_DB, ge=0)
    """Speech that stands further than this above its pauses is left as it is."""

    def describe(self, wave: Spec, speech: Spec, noise: Spec | None = None) -> Spec:
        return super().describe(wave)

    def apply(
        self,
        wave: Waveform,
        context: Context,
        speech: SpeechStates,
        noise: NoiseStates | None = None,
    ) -> Float32:
        return enhance_softly(wave, context.spec.rate_hz, speech, noise, **dict(self))
