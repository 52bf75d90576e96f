import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern

from ablate.samplers.cost_aware.kernel import SLOPE_VARIANCE, AccuracyKernel

GROUPS = np.array([0, 0, 1, 2])
FEATURES = np.random.default_rng(0).normal(size=(80, 5))  # the first is the score at the rung before


def test_equals_the_sum_of_scikit_learns_kernels():
    kernel = AccuracyKernel(GROUPS, np.log([0.5, 0.2, 0.7, 0.1, 3, 12, 0.75]))
    scaled = FEATURES[:, 1:] * [1, 1, 2, 0.5]
    expected = 1 + 0.5 * Matern(nu=2.5)(scaled) + 0.2 * scaled @ scaled.T + 0.7 * RBF()(FEATURES[:, -1:])
    expected += SLOPE_VARIANCE * DotProduct(0)(FEATURES[:, :1])
    assert np.allclose(kernel(FEATURES, FEATURES), expected)
    assert np.allclose(kernel(FEATURES), expected + 0.1 * np.eye(80))
    assert np.allclose(kernel.diag(FEATURES), np.diag(expected))


def test_gradient_matches_finite_differences():
    kernel = AccuracyKernel.prior(GROUPS)
    numeric = approx_fprime(kernel.theta, lambda theta: AccuracyKernel(GROUPS, theta)(FEATURES[:8]).ravel(), 1e-6)
    assert np.allclose(kernel(FEATURES[:8], eval_gradient=True)[1].reshape(64, -1), numeric, atol=1e-4)


@pytest.mark.parametrize("noise", [0.1, 0.7])
def test_the_fit_recovers_the_noise(noise):
    kernel = AccuracyKernel.prior(GROUPS)
    scores = np.sin(FEATURES[:, 3]) + np.random.default_rng(1).normal(0, noise, 80)
    fitted = GaussianProcessRegressor(kernel, optimizer=kernel.most_probable).fit(FEATURES, scores).kernel_
    assert np.exp(fitted.theta[3] / 2) == pytest.approx(noise, rel=0.3)
