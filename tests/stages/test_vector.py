import numpy as np
import pytest

from cepmill.stages import vector as v
from cepmill.stages.jit import kernel
from cepmill.stages.matrix import matmul
from cepmill.stages.vector import LANES

pytestmark = pytest.mark.oracle


@kernel
def operate(x, out):
    a, b = v.load(x, 0), v.load(x, (1, 0))
    c = a
    c += 2
    c *= b
    v.store(out, 0, (1 - a) * b / 3 + -c)
    v.store(out, 1, v.fma(a, 2, v.sqrt(abs(b))))
    v.store(out, 2, v.minimum(a, b) + v.maximum(a, 0))
    v.store(out, 3, v.select((a < b) & (a >= 0) | (b == b[3]), a, 7))
    v.store(out, 4, v.splat_as(v.total(a), out) + v.largest(b))
    v.store(out, 5, v.convert(v.convert(a * 9, np.int32), out) + v.convert(v.splat(1), out))
    v.store(out, 6, v.load_first(x, (0, 2), 5))
    v.store_first(out, 7, a, 3)
    return v.bits(a < b)


@kernel
def exp_and_log(x, exps, logs):
    for i in range(0, len(x), LANES):
        v.store(exps, i, v.exp(v.load(x, i)))
        v.store(logs, i, v.log(v.load(x, i)))


@kernel
def transposed(x):
    out = v.aligned_zeros((LANES, LANES), np.float32)
    v.transpose(x, (1, 2), x.shape[1], out, 0, LANES)
    return out


def exp_log(values):
    x = np.resize(np.float32(values), v.padded(len(values)))
    exps, logs = np.empty_like(x), np.empty_like(x)
    exp_and_log(x, exps, logs)
    return np.float64(x), exps, logs


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_operators_agree_with_numpy(dtype):
    a, b = x = np.random.default_rng(0).normal(size=(2, LANES)).astype(dtype)
    out = np.zeros((8, LANES), dtype)
    assert operate(x, out) == (a < b) @ 2 ** np.arange(LANES)
    expected = [
        (1 - a) * b / 3 - (a + 2) * b,
        a * 2 + np.sqrt(abs(b)),
        np.minimum(a, b) + np.maximum(a, 0),
        np.where((a < b) & (a >= 0) | (b == b[3]), a, 7),
        np.full(LANES, a.sum() + b.max()),
        np.trunc(a * 9) + 1,
        np.pad(a[2:7], (0, LANES - 5)),
        np.pad(a[:3], (0, LANES - 3)),
    ]
    np.testing.assert_allclose(out, expected, atol=20 * np.finfo(dtype).eps)


def test_exp_and_log_are_as_accurate_as_stated():
    x, exps, _ = exp_log(np.linspace(-87, 88, 100_000))
    np.testing.assert_allclose(exps, np.exp(x), rtol=3e-7)
    x, _, logs = exp_log(np.geomspace(2e-38, 1e38, 100_000))
    np.testing.assert_allclose(logs, np.log(x), atol=2e-7, rtol=1.2e-7)


def test_exp_and_log_at_the_edges():
    _, exps, logs = exp_log([np.nan, -np.inf, -100, 0, 1, 1e9])
    assert np.isnan([exps[0], logs[0]]).all()
    assert list(exps[1:4]) == [0, 0, 1]
    assert logs[4] == 0
    assert np.isfinite(exps[5])


def test_transpose_into_aligned_memory():
    x = np.arange(20 * 23, dtype=np.float32).reshape(20, 23)
    out = transposed(x)
    np.testing.assert_array_equal(out, x[1 : 1 + LANES, 2 : 2 + LANES].T)
    assert out.ctypes.data % 64 == v.aligned_zeros((3,), np.float64).ctypes.data % 64 == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matmul_of_any_size_writes_only_its_output(dtype):
    rng = np.random.default_rng(0)
    for m, k, n in rng.integers(0, 70, (60, 3)):
        a, b = rng.normal(size=(m, k)).astype(dtype), rng.normal(size=(k, n)).astype(dtype)
        out = np.full((m + 1, n), 9, dtype)
        matmul(a, b, out[:m])
        np.testing.assert_allclose(out[:m], np.float64(a) @ b, atol=200 * np.finfo(dtype).eps)
        assert (out[m] == 9).all()
