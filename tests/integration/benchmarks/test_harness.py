"""The benchmark harness. No test depends on elapsed time."""

import pkgutil
import sys

import gguf
import pytest
from click.testing import CliRunner

from benchmarks import jobs
from benchmarks.__main__ import main
from benchmarks.jobs import audit, small
from benchmarks.synthetic_models import SyntheticLlama
from benchmarks.table import Baseline, Row, format_row
from benchmarks.timing import Timing, time_command
from samebits._pinned.runtime.process import CommandError


def test_all_jobs_are_registered():
    assert sorted(jobs.JOBS) == sorted(module.name for module in pkgutil.iter_modules(jobs.__path__))


def test_marks_each_missed_target():
    row = Row("job", Timing(3, 150), Baseline("peer", Timing(2, 1500)), 1.25, 200, 2)
    targets = "1.25 **missed**, 2 s **missed**, 200 MB"
    assert format_row(row) == f"| job | 3.00 s, 150 MB | peer | 2.00 s, 1,500 MB | 1.50 | {targets} |"
    assert "**not measured**" in format_row(Row("job", Timing(3), Baseline("peer", None), 1.25))


def test_failed_job_keeps_rows_and_continues(monkeypatch):
    def run_failing_benchmark(inputs):
        yield Row("before", Timing(1), Baseline("peer", Timing(1)))
        time_command([sys.executable, "-c", "raise SystemExit(1)"])

    monkeypatch.setattr("compileall.compile_dir", lambda *_, **__: True)
    monkeypatch.setattr(small, "run_benchmark", run_failing_benchmark)
    monkeypatch.setattr(audit, "run_benchmark", lambda inputs: [Row("after", Timing(1), Baseline("peer", Timing(1)))])
    result = CliRunner().invoke(main, ["small", "audit"])
    job_cells = [line.split(" | ")[0] for line in result.stdout.splitlines()[-3:]]
    assert (result.exit_code, job_cells) == (1, ["| before", "| the rest of `small`", "| after"])


def test_measures_memory_and_checks_exit_code():
    command = [sys.executable, "-c", "buffer = b'x' * 100_000_000; raise SystemExit(3)"]
    assert 100 < time_command(command, exit_code=3, max_runs=1).megabytes < 150
    with pytest.raises(CommandError):
        time_command(command, max_runs=1)


def test_sparse_model_has_same_size_as_dense(tmp_path):
    llama = SyntheticLlama(hidden_size=128, intermediate_size=256, block_count=2, vocab_size=99)
    llama.write(dense_path := tmp_path / "written.gguf")
    llama.write_sparse(sparse_path := tmp_path / "sparse.gguf", gguf.GGMLQuantizationType.BF16)
    assert sparse_path.stat().st_size == dense_path.stat().st_size
    assert len(gguf.GGUFReader(sparse_path).tensors) == 21


def test_counts_memory_of_orphaned_process():
    script = "import os, sys; pid = os.fork(); pid or sys.exit(len(b'x' * 100_000_000)); "
    script += "os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)"
    assert time_command([sys.executable, "-c", script], max_runs=1).megabytes > 100
