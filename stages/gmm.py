"""The `gmm` estimator, whose model is the clean speech that the enhancers expect."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from pydantic import Field

from cepmill.pipeline.data import Data
from cepmill.pipeline.spec import Float32, Float64, Frames, Kind, Spec
from cepmill.pipeline.stage import Context, Estimator
from cepmill.stages.forward_backward import Chain
from cepmill.stages.mixture import BLOCK, Mixture, fit_mixture, maximise, monomials
from cepmill.stages.scene import scenes


@dataclass(frozen=True, eq=False)
class GmmModel(Mixture):
    """A mixture whose components follow one another as a Markov chain."""

    transitions: Float64
    """(components, components): row g gives the next frame's component after g."""

    @cached_property
    def chain(self) -> Chain:
        """The transitions as `forward_backward` takes them."""
        return Chain.of(self.transitions)


def without_gain(log_power: Float32, spec: Spec) -> Float32:
    """The audible frames of a log spectrum, each minus the speech level around it."""
    return np.concatenate([log_power[:0], *(s.frames[s.core] for s in scenes(log_power, spec))])


def overlapping_blocks(frames: Float32) -> Iterator[Float32]:
    """Blocks that share one frame, so that each pair of neighbours lies in exactly one."""
    return (frames[start : start + BLOCK + 1] for start in range(0, len(frames), BLOCK))


def to_transitions(counts: Float64, weights: Float64) -> Float64:
    """Probabilities from (from, to) counts. Five more in each row keep every move possible."""
    smoothed = counts + 5 * weights
    transitions: Float64 = smoothed / smoothed.sum(1, keepdims=True)
    return transitions


class Gmm(Estimator):
    """A mixture of diagonal Gaussians, with the transitions between its components.

    It is trained by split and merge on a sample of the frames. One pass over the whole corpus then
    re-estimates it and counts the transitions. A log spectrum first loses its digital silence and
    its speech level, so the model suits recordings at any gain.
    """

    components: int = Field(64, ge=1, le=2048)
    """The number of Gaussians."""
    variance_floor: float = Field(0.01, gt=0)
    """The least variance, in the squared unit of the input."""
    sample_frames: int = Field(100_000, ge=100, le=5_000_000)
    """How many frames split and merge sees. They are held in memory."""

    def describe(self, frames: Spec) -> Spec:
        if self.sample_frames < 2 * self.components:
            raise ValueError(
                f"sample_frames must be at least twice the {self.components} components"
            )
        return super().describe(frames)

    def observe(self, frames: Frames, context: Context) -> Float32:
        is_spectrum = context.spec.kind is Kind.LOG_SPECTRUM
        return without_gain(frames, context.spec) if is_spectrum else frames

    def fit(self, data: Data) -> GmmModel:
        start = fit_mixture(data.sample(self.sample_frames), self.components, self.variance_floor)
        sums, pairs = data.sum(partial(_statistics, start))
        final = maximise(sums, self.variance_floor)
        transitions = to_transitions(pairs, final.weights)
        return GmmModel(final.weights, final.means + start.centre, final.variances, transitions)


def _statistics(mixture: Mixture, frames: Float32) -> tuple[Float64, Float64]:
    """One utterance's E step around the mixture's centre, and its soft counts of transitions."""
    size = len(mixture.weights)
    sums, pairs = np.zeros(mixture.projection.shape), np.zeros((size, size))
    for block in overlapping_blocks(frames):
        shares = mixture.posteriors(block)
        sums += shares[:BLOCK].T @ monomials(block[:BLOCK] - mixture.centre)
        pairs += shares[:-1].T @ shares[1:]
    return sums, pairs
