"""The final stage of every step that writes a GGUF: reorder its tensors and return the step's facts."""

from pathlib import Path

from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.runtime.parallel import open_thread_pool
from samebits._reproduce.engine.step import OUTPUT_DIRECTORY, Facts
from samebits._reproduce.gguf.reorder import reorder_gguf

UNORDERED_PATH = Path("unordered.gguf")


def finalize_gguf(type_name: str, order_from: Path | None = None) -> Facts:
    """Rewrite UNORDERED_PATH in block order as the step's output, and return the facts.

    The digest before reordering is recorded for comparison with the output of the stock tools.
    """
    with open_thread_pool(1) as pool:
        unordered_sha256 = pool.submit(compute_file_sha256, UNORDERED_PATH)
        reorder_gguf(UNORDERED_PATH, OUTPUT_DIRECTORY / "model.gguf", order_from)
    return {"type": type_name, "sha256_before_reordering": unordered_sha256.result()}
