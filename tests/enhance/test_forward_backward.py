import numpy as np
import pytest

from cepmill.stages.forward_backward import Chain, forward_backward


def dense(scores, start, transitions):
    likelihoods = np.exp(scores - scores.max(1, keepdims=True))
    alpha, beta = np.empty_like(likelihoods), np.ones_like(likelihoods)
    for t in range(len(scores)):
        alpha[t] = likelihoods[t] * (alpha[t - 1] @ transitions if t else start)
        alpha[t] /= alpha[t].sum()
    for t in reversed(range(len(scores) - 1)):
        beta[t] = transitions @ (likelihoods[t + 1] * beta[t + 1])
        beta[t] /= beta[t].sum()
    return alpha * beta / (alpha * beta).sum(1, keepdims=True)


def sticky(rng, states):
    return 0.6 * np.eye(states) + 0.4 * rng.dirichlet(np.ones(states), states)


@pytest.mark.oracle
@pytest.mark.parametrize(("frames", "states"), [(1, 5), (40, 1), (40, 7), (40, 64), (30, 150)])
def test_one_chain_matches_the_dense_recursion(frames, states):
    rng = np.random.default_rng(states)
    scores = 3 * rng.standard_normal((frames, states)) - 100
    start, transitions = rng.dirichlet(np.ones(states)), sticky(rng, states)
    found = forward_backward(scores, start, Chain.of(transitions))
    np.testing.assert_allclose(found, dense(scores, start, transitions), atol=0.01)
    np.testing.assert_allclose(found.sum(1), 1, atol=1e-5)


@pytest.mark.oracle
def test_two_chains_match_their_product_chain():
    rng = np.random.default_rng(0)
    scores = 3 * rng.standard_normal((40, 3, 20))
    start, speech, noise = rng.dirichlet(np.ones(60)), sticky(rng, 20), sticky(rng, 3)
    found = forward_backward(scores, start.reshape(3, 20), Chain.of(speech), Chain.of(noise))
    expected = dense(scores.reshape(40, 60), start, np.kron(noise, speech))
    np.testing.assert_allclose(found.reshape(40, 60), expected, atol=0.01)


def test_a_forbidden_move_that_the_scores_demand_stays_finite():
    scores = np.array([[0, -1e4], [-1e4, 0]] * 20)
    found = forward_backward(scores, np.array([1.0, 0.0]), Chain.of(np.eye(2)))
    np.testing.assert_allclose(found.sum(1), 1, atol=1e-5)


def test_no_frames():
    assert forward_backward(np.zeros((0, 3)), np.ones(3) / 3, Chain.of(np.eye(3))).shape == (0, 3)
