from pathlib import Path

import pytest

from samebits._verify.core.codes.machine import MachineCode
from tests.support.cli import run_samebits
from tests.support.prerequisites import require_program
from tests.support.sandboxes import simulate_machine


def get_messages(outcome, status):
    return {check["code"]: check["actual"] for check in outcome.get_checks(status)}


def test_ready_machine(cache):
    require_program("bwrap")
    outcome = run_samebits("doctor", "--json")
    assert outcome.exit_code == 0
    assert list(get_messages(outcome, "ok")) == list(MachineCode)
    assert str(cache.root) in run_samebits("doctor").stdout


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has the driver")
def test_missing_prerequisites_are_unchecked(tmp_path):
    (tmp_path / "file").touch()
    with simulate_machine("none", tmp_path):
        outcome = run_samebits("doctor", "--backend", "cuda", "--json", env={"SAMEBITS_CACHE": tmp_path / "file/x"})
    missing = get_messages(outcome, "unchecked")
    assert outcome.exit_code == 3
    assert missing.keys() == {"machine.sandbox", "machine.backend", "machine.driver", "machine.cache"}
    assert "SAMEBITS_SANDBOX" in missing["machine.sandbox"]
    assert "PATH" in missing["machine.backend"]
    assert "NVIDIA" in missing["machine.driver"]
    assert str(tmp_path / "file") in missing["machine.cache"]


def test_reports_landlock_fallback(tmp_path):
    with simulate_machine("landlock", tmp_path):
        assert get_messages(run_samebits("doctor", "--json"), "ok")["machine.sandbox"].startswith("Landlock ABI ")


def test_suggests_backend_for_typo():
    outcome = run_samebits("doctor", "--backend", "vulcan")
    assert (outcome.exit_code, "'vulkan'" in outcome.stderr) == (2, True)
