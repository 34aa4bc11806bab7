"""Random numbers that depend only on a seed and a purpose string, not on a library or on earlier draws."""

import json
from dataclasses import dataclass

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray


@dataclass(frozen=True)
class Blake3Rng:
    """A stateless generator: each method restarts the stream. `purpose` is hashed, so its spelling must not change."""

    seed: int
    purpose: str

    def generate_words(self, count: int) -> NDArray[np.uint64]:
        """Return the BLAKE3 output stream of the JSON text `[seed, "purpose"]` as little-endian 64-bit words."""
        stream = blake3(json.dumps([self.seed, self.purpose]).encode())
        return np.frombuffer(stream.digest(8 * count), "<u8")

    def sample_uniform(self, count: int) -> NDArray[np.float64]:
        """Return `count` samples from the open interval (0, 1)."""
        return ((self.generate_words(count) >> 12).astype(np.float64) + 0.5) / (1 << 52)

    def sample_permutation(self, count: int) -> NDArray[np.intp]:
        """Return a permutation of `range(count)`."""
        return np.argsort(self.generate_words(count), kind="stable")

    def sample_normal(self, count: int) -> NDArray[np.float32]:
        """Return `count` standard normal samples, by the Box-Muller transform."""
        import torch

        from samebits._reproduce.exact.functions import cos, log, sqrt

        radius_samples, angle_samples = torch.from_numpy(self.sample_uniform(2 * count)).view(count, 2).T
        radii, cosines = sqrt((log(radius_samples) * -2.0).float()), cos(angle_samples * (2 * np.pi)).float()
        return np.asarray((radii * cosines).numpy())
