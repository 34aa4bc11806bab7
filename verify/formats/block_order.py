"""Block order: token_embd, other tensors outside the blocks, blk.0 to blk.N, output_norm, output."""

import re
from collections.abc import Sequence

_BLOCK_PATTERN = re.compile(r"blk\.([0-9]{1,9})\.")
_NON_BLOCK_RANKS = {"token_embd": 0, "output_norm": 3, "output": 4}


def get_block_index(name: str) -> int | None:
    """Return N for a tensor named `blk.N.*`, and None for any other."""
    return int(match[1]) if (match := _BLOCK_PATTERN.match(name)) else None


def sort_in_block_order(names: Sequence[str]) -> list[str]:
    """Return `names` in block order. The sort is stable within a block, and within each other group."""
    return sorted(names, key=_get_sort_key)


def _get_sort_key(name: str) -> tuple[int, int]:
    if (block := get_block_index(name)) is not None:
        return 2, block
    return _NON_BLOCK_RANKS.get(name.partition(".")[0], 1), 0
