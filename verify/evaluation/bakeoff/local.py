"""Run a bakeoff on a GGUF, served by the pinned llama-server for the duration of the run."""

from pathlib import Path

from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.common.errors import Unavailable
from samebits._pinned.toolchain.provider import Tools, require_reader_sandbox
from samebits._verify.evaluation.bakeoff.context_sweep import DEFAULT_CONTEXT_LIMIT
from samebits._verify.evaluation.bakeoff.run import BakeoffRun
from samebits._verify.evaluation.bakeoff.runner import run_bakeoff
from samebits._verify.formats.split import open_model
from samebits._verify.inference.client import OpenAIClient
from samebits._verify.inference.server import serve_model
from samebits._verify.records.bakeoff import CONTEXT_MARGIN
from samebits._verify.storage.locations import get_local_path

_EVIDENCE_TIMEOUT_SECONDS = 86_400
_SERVER_FAILURES = ("connection_failed", "connection_lost", "stream_cut", "timeout")


def run_on_file(run: BakeoffRun, model: str | Path, tools: Tools, threads: int, timeout: float) -> None:
    """Execute `run` and record the sandbox. Evidence omits it, since its bytes must not depend on that."""
    run.served = (run.served or {}) | {"sandbox": require_reader_sandbox().description}
    _serve_and_run(run, model, tools, threads, timeout)


def _serve_and_run(run: BakeoffRun, model: str | Path, tools: Tools, threads: int, timeout: float) -> None:
    with open_model(model) as opened:
        header = opened.shards[0].header
        paths = [get_local_path(shard.source.name) for shard in opened.shards]
    digests = list(map(compute_file_sha256, paths))
    shards = {"shard_sha256": digests} if len(digests) > 1 else {}
    toolchain = {"llama_cpp": tools.llama_cpp, "backend": tools.backend}
    run.served = {"model_sha256": digests[0], **shards, **toolchain, **(run.served or {})}
    run.identity = {"engine": f"llama.cpp-{tools.llama_cpp}"} | run.identity
    trained_context = header.get_value(f"{header.get_value('general.architecture')}.context_length")
    # The model's full context can need more memory than its weights, so serve only what the run requires.
    settings = run.settings
    required = (target + CONTEXT_MARGIN + settings.max_completion_tokens for target in settings.context_targets)
    context = settings.max_model_len or max([DEFAULT_CONTEXT_LIMIT, *required])
    if isinstance(trained_context, int) and trained_context > 0:
        context = min(context, trained_context)
    with (
        serve_model(tools, paths[0].absolute(), context=context, threads=threads) as server,
        OpenAIClient(server.url, server.key, timeout) as client,
    ):
        run_bakeoff(run, client, paths[0].name)


def run_for_evidence(run: BakeoffRun, model: Path, tools: Tools, threads: int) -> None:
    """Execute `run` for a gate. Raises Unavailable if the server fails.

    Evidence describes the model, so neither a slow machine nor a killed server may affect it.
    """
    _serve_and_run(run, model, tools, threads, _EVIDENCE_TIMEOUT_SECONDS)
    for response in run.responses:
        if response.fault in _SERVER_FAILURES:
            raise Unavailable(f"llama-server stopped responding: {response.error}")
