"""Confidence intervals for rates."""

import math

_Z_95 = 1.959963984540054


def compute_wilson_interval(rate: float, sample_size: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of `rate`, measured on `sample_size` cases."""
    weight = _Z_95**2 / sample_size
    center = rate + weight / 2
    half_width = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    low, high = (center - half_width) / (1 + weight), (center + half_width) / (1 + weight)
    return 0.0 if rate == 0 else low, 1.0 if rate == 1 else high
