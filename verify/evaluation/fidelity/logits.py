"""Compare the logits of two models at one position."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits._verify.records.fidelity import TOP_K, PositionScore

# numpy's exp and log differ between processors in the last bit. Rounding to 6 decimals hides that.
_DECIMALS = 6
# Replaces -inf, with which some models mask a token, so that 0 * log 0 stays zero.
_MASKED_LOGIT = -1e30
_CHUNK_COUNT = 64
_Logits = NDArray[np.float32]
_Function = Callable[[Any], Any]


def compare_logits(
    token: int, variant: _Logits, reference: _Logits, exp: _Function = np.exp, log: _Function = np.log
) -> PositionScore:
    """Return the KL divergence and top-k agreement of `variant` with `reference`.

    The result is as reproducible as `exp` and `log` are. Raises ValueError for NaN or +inf logits.
    """
    variant_top, reference_top = _find_top_tokens(variant), _find_top_tokens(reference)
    variant_top1, reference_top1 = variant_top[0], reference_top[0]
    p, q = _subtract_max(variant, variant_top1), _subtract_max(reference, reference_top1)
    weights = exp(p)
    total = weights.sum()
    p -= q
    p *= weights
    kld = p.sum() / total - log(total) + log(exp(q).sum())
    return PositionScore(
        token=token,
        kld=max(0.0, round(float(kld), _DECIMALS)),
        reference_top1=reference_top1,
        variant_top1=variant_top1,
        margin=abs(round(float(q[variant_top1]), _DECIMALS)),
        top8_shared=len(set(variant_top) & set(reference_top)),
    )


def _find_top_tokens(logits: _Logits) -> list[int]:
    """Return the TOP_K token ids by descending logit. Ties go to the lower id."""
    chunk_maxima = np.maximum.reduceat(logits, np.arange(0, len(logits), max(1, len(logits) // _CHUNK_COUNT)))
    if not np.isfinite(chunk_maxima.max()):
        raise ValueError("its logits contain NaN or infinity")
    # At least TOP_K logits reach the TOP_K-th largest chunk maximum. This is much faster than a full partition.
    candidates = np.flatnonzero(logits >= np.partition(chunk_maxima, -TOP_K)[-TOP_K])
    return [int(token) for token in candidates[np.argsort(-logits[candidates], kind="stable")[:TOP_K]]]


def _subtract_max(logits: _Logits, argmax: int) -> NDArray[np.float64]:
    shifted = np.maximum(logits, _MASKED_LOGIT, dtype=np.float64)
    shifted -= shifted[argmax]
    return shifted
