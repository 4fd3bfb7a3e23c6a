"""The soft mode's models of speech and of noise: Markov chains of full-covariance Gaussians."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from pydantic import Field

from cepmill.pipeline.data import Data
from cepmill.pipeline.spec import Array, Float32, Float64, Kind, Spec, Waveform
from cepmill.pipeline.stage import Context, Estimator, Model
from cepmill.stages.cckf.hops import hops_at
from cepmill.stages.cckf.recording import scenes_of, sound_of
from cepmill.stages.forward_backward import Chain
from cepmill.stages.gmm import to_transitions
from cepmill.stages.jit import kernel
from cepmill.stages.kmeans import kmeans, nearest
from cepmill.stages.scene import Scene

_PRIOR_FRAMES = 20
"""Each covariance is drawn towards the pooled one as if by this many frames."""
_VARIANCE_FLOOR = 0.02


@dataclass(frozen=True, eq=False)
class States(Model):
    """Gaussians of log spectra that follow one another as a Markov chain."""

    weights: Float32
    """(states,), summing to 1."""
    means: Float32
    """(states, bands)."""
    covariances: Float32
    """(states, bands, bands)."""
    transitions: Float32
    """(states, states): row i gives the next frame's state after i."""

    @cached_property
    def lanes(self) -> tuple[Float32, Float32, Float32]:
        """The means, variances and covariances with the states along the last axis."""
        variances = np.einsum("kii->ik", self.covariances)
        return self.means.T.copy(), variances.copy(), self.covariances.transpose(1, 2, 0).copy()


@dataclass(frozen=True, eq=False)
class SpeechStates(States):
    """States of clean speech, relative to the speech level."""

    @cached_property
    def chain(self) -> Chain:
        """The transitions as `forward_backward` takes them."""
        return Chain.of(self.transitions)

    @cached_property
    def loud(self) -> Float32:
        """(bands,): the mean of the loudest fifth of the frames."""
        order = np.argsort(-self.means.mean(1), kind="stable")
        shares = np.diff(np.minimum(self.weights[order].cumsum(), 0.2), prepend=0) / 0.2
        return (shares @ self.means[order]).astype(np.float32)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class NoiseStates(States):
    """States of noise, relative to the mean spectrum of its quiet frames."""


def fit_states(data: Data, count: int, sample_frames: int) -> tuple[Float32, ...]:
    """The fields of `States`, from observations of (frames, bands).

    k-means finds the states in a sample. One pass over the whole corpus then gives their moments
    and counts their transitions.
    """
    rows = data.sample(sample_frames)
    if len(rows) < 4 * count:
        raise ValueError(f"{len(rows)} frames of 20 ms are too few to fit {count} states")
    centres = kmeans(rows, count, data.seed, passes=40)
    sums, pairs = data.sum(partial(_statistics, centres))
    counts, totals = sums[:, -1:, -1], sums[:, -1, :-1]
    means = np.where(counts > 0, totals / np.maximum(counts, 1), centres)
    scatter = sums[:, :-1, :-1] - totals[:, :, None] * means[:, None]
    scatter += _PRIOR_FRAMES * scatter.sum(0) / counts.sum()
    covariances = scatter / (counts[..., None] + _PRIOR_FRAMES)
    covariances += _VARIANCE_FLOOR * np.eye(means.shape[1])
    weights = (counts[:, 0] + 1) / (counts + 1).sum()
    parts = weights, means, covariances, to_transitions(pairs, weights)
    return tuple(part.astype(np.float32) for part in parts)


def _statistics(centres: Float64, frames: Float32) -> tuple[Float64, Float64]:
    """Each state's sum of v vᵀ, where v is a frame and then 1; and the counts of transitions."""
    count, bands = centres.shape
    sums, pairs = np.zeros((count, bands + 1, bands + 1)), np.zeros((count, count))
    _accumulate(
        np.column_stack([frames, np.ones(len(frames))]), nearest(frames, centres), sums, pairs
    )
    return sums, pairs


@kernel
def _accumulate(rows: Float64, owners: Array, sums: Float64, pairs: Float64) -> None:
    for t in range(len(rows)):
        if t:
            pairs[owners[t - 1], owners[t]] += 1
        for i in range(rows.shape[1]):
            for j in range(rows.shape[1]):
                sums[owners[t], i, j] += rows[t, i] * rows[t, j]


class _StatesEstimator(Estimator):
    sample_frames: int = Field(100_000, ge=100, le=5_000_000)
    """How many frames the search for the states sees. They are held in memory."""

    def describe(self, wave: Spec) -> Spec:
        return replace(hops_at(wave.rate_hz).spec, kind=Kind.MODEL)

    def observe(self, wave: Waveform, context: Context) -> Float32:
        hops = hops_at(context.spec.rate_hz)
        parts = (self._relative(scene) for scene in scenes_of(sound_of(wave, hops), hops))
        return np.concatenate([np.empty((0, hops.spec.width), np.float32), *parts])

    def _relative(self, scene: Scene) -> Float32:
        raise NotImplementedError


class CckfSpeech(_StatesEstimator):
    """The model of clean speech for `cckf`: a Markov chain of spectra in Mel bands.

    It learns from every 20 ms frame, pauses included, relative to the speech level, so it suits
    recordings at any gain.
    """

    states: int = Field(192, ge=1, le=2048)
    """The number of states. The filter's time grows with it."""

    def _relative(self, scene: Scene) -> Float32:
        return np.maximum(scene.frames[scene.core], -16)

    def fit(self, data: Data) -> SpeechStates:
        return SpeechStates(*fit_states(data, self.states, self.sample_frames))


class CckfNoise(_StatesEstimator):
    """The model of noise for `cckf`: how noise swells and fades around its quiet frames.

    Each few seconds of noise lose the mean spectrum of their quiet frames, which the filter takes
    from the pauses instead. So the model needs no labels, and carries over to other noises.
    """

    states: int = Field(3, ge=1, le=16)
    """The number of states. The filter's time grows with it."""

    def _relative(self, scene: Scene) -> Float32:
        offsets: Float32 = scene.frames[scene.core] - scene.frames[scene.pauses].mean(0)
        return offsets

    def fit(self, data: Data) -> NoiseStates:
        return NoiseStates(*fit_states(data, self.states, self.sample_frames))
