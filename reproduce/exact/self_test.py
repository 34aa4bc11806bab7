"""A known-answer test, which rejects a device that cannot compute exactly before any work starts."""

import torch
from blake3 import blake3

from samebits._pinned.common.errors import Unavailable
from samebits._reproduce.exact.mode import ARITHMETIC_VERSION
from samebits._reproduce.exact.rng import Blake3Rng

_EXPECTED_DIGEST = "d6875611dd37eb04"


def compute_test_digest(device: str) -> str:
    """Hash results that expose flushed subnormals, fused or emulated products, and approximate division."""
    x = torch.from_numpy(Blake3Rng(0, "self test").sample_uniform(96 * 96) - 0.5).view(96, 96).float().to(device)
    results = [x @ x, x.softmax(-1), x.abs().rsqrt(), x / 3, x * 1e-39, x.sum(-1), x * x + x]
    return blake3(b"".join(result.cpu().numpy().tobytes() for result in results)).hexdigest(8)


def require_exact_device(device: str) -> None:
    """Raise Unavailable if `device` fails the test. ExactMode must be active."""
    if (digest := compute_test_digest(device)) != _EXPECTED_DIGEST:
        raise Unavailable(
            f"the {device} device failed the {ARITHMETIC_VERSION} self-test (expected digest {_EXPECTED_DIGEST}, "
            f"got {digest}), so its results would not be reproducible; use --backend cpu, and report the device"
        )
