"""Independent constant-velocity Kalman filters for C channels of each of N tracks.

A state is an (N, 5, C) array. Its rows are the value, the rate per second, the value's variance, the covariance of
both, and the rate's variance. The value of a channel that has not been measured is NaN.
"""

import numpy as np
from numpy.typing import NDArray

VALUE, RATE, VARIANCE, COVARIANCE, RATE_VARIANCE = range(5)


def predict_states(states: NDArray, interval_s: NDArray, acceleration_variance: NDArray) -> NDArray:
    """Return `states` after the (N, 1) `interval_s`. `acceleration_variance` is the (N, C) white noise density."""
    value, rate, variance, covariance, rate_variance = states.swapaxes(0, 1).copy()  # contiguous rows are faster
    rate_noise = acceleration_variance * interval_s
    rows = (
        value + rate * interval_s,
        rate,
        variance + interval_s * (2 * covariance + interval_s * (rate_variance + rate_noise / 3)),
        covariance + interval_s * (rate_variance + rate_noise / 2),
        rate_variance + rate_noise,
    )
    return np.array(rows).swapaxes(0, 1)


def update_states(
    states: NDArray, measured: NDArray, noise_variance: NDArray, initial_rate_variance: NDArray
) -> NDArray:
    """Return `states` corrected by the (N, C) values `measured`, which are NaN where there is no measurement.

    A channel without a value starts at its measurement, with a rate of 0 and `initial_rate_variance`.
    """
    rows = states.swapaxes(0, 1).copy()
    value, rate, variance, covariance, rate_variance = rows
    residual = measured - value
    residual_variance = variance + noise_variance
    value_gain = variance / residual_variance
    rate_gain = covariance / residual_variance
    updated_rows = (
        value + value_gain * residual,
        rate + rate_gain * residual,
        variance - value_gain * variance,
        covariance - value_gain * covariance,
        rate_variance - rate_gain * covariance,
    )
    zeros = np.zeros(measured.shape)
    initial_rows = (measured, zeros, noise_variance, zeros, initial_rate_variance)
    new_rows = np.where(np.isnan(value), initial_rows, updated_rows)
    return np.where(np.isnan(measured), rows, new_rows).swapaxes(0, 1)
