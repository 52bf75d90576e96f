import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern, PairwiseKernel

from ablate.samplers.cost_aware.gaussian_process import SLOPE_VARIANCE, GaussianProcess

GROUPS = np.array([0, 0, 1])
INPUTS = np.random.default_rng(0).normal(size=(80, 5))  # the score at the rung before, three features and log cost


def fitted(inputs, noise=0.1):
    process = GaussianProcess(GROUPS)
    targets = np.sin(inputs[:, 3]) + np.random.default_rng(1).normal(0, noise, len(inputs))
    process.fit(inputs, targets, np.zeros(len(inputs)))
    return process, targets


def test_the_kernel_is_the_sum_of_scikit_learns():
    process = GaussianProcess(GROUPS)
    process.log_scales = np.log([0.5, 0.2, 0.7, 0.1, 3, 12, 0.75])
    scaled = INPUTS[:, 1:] * [1, 1, 2, 0.5]
    expected = 1 + 0.5 * Matern(nu=2.5)(scaled) + 0.2 * scaled @ scaled.T + 0.7 * RBF()(INPUTS[:, -1:])
    assert np.allclose(process.covariance(INPUTS, INPUTS), expected + SLOPE_VARIANCE * DotProduct(0)(INPUTS[:, :1]))


def test_predictions_equal_scikit_learns():
    process, targets = fitted(INPUTS[:10])
    process.extend(INPUTS[10:12], np.ones(2), np.full(2, 0.5))
    kernel = PairwiseKernel(metric=lambda a, b, gamma: process.covariance(a[None], b[None])[0, 0])
    noise = process.noise + np.r_[np.zeros(10), 0.5, 0.5]
    oracle = GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(INPUTS[:12], np.r_[targets, 1, 1])
    mean, std = oracle.predict(INPUTS[12:20], return_std=True)
    assert np.allclose(process.predict(INPUTS[12:20]), [mean, std**2], atol=1e-5)


def test_the_gradient_matches_finite_differences():
    process, _ = fitted(INPUTS[:12])
    at = process.log_scales + np.random.default_rng(2).normal(size=7)
    assert np.allclose(process.loss(at)[1], approx_fprime(at, lambda scales: process.loss(scales)[0], 1e-6), atol=1e-3)


@pytest.mark.parametrize("noise", [0.1, 0.7])
def test_tuning_recovers_the_noise(noise):
    process, _ = fitted(INPUTS, noise)
    process.tune()
    assert process.noise**0.5 == pytest.approx(noise, rel=0.35)
