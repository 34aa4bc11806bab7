"""No directory listing silently omits an entry that cannot be read."""

import os
import shutil

import pytest

from tests.support.cli import run_samebits, start_samebits, wait_for_result
from tests.support.prerequisites import require_program


def write_adapter(directory):
    directory.mkdir()
    (directory / "lora.bin").write_text("weights")
    return directory


def run_unprivileged(*arguments):
    """Run samebits without CAP_DAC_OVERRIDE, which root loses in a user namespace with no UID mapping."""
    return wait_for_result(
        start_samebits(*arguments, command_prefix=[require_program("unshare"), "--user"] if os.geteuid() == 0 else [])
    )


@pytest.mark.parametrize("fault", ["external symlink", "dangling symlink", "unreadable", "unsearchable"])
def test_inaccessible_entry_is_never_omitted(tmp_path, fault):
    (model_directory := tmp_path / "model").mkdir()
    (model_directory / "config.json").write_text("{}")
    manifest_path = tmp_path / "files.json"
    assert run_samebits("manifest", model_directory, "-o", manifest_path).exit_code == 0
    clean_copy = shutil.copytree(model_directory, tmp_path / "copy")
    entry = model_directory / "adapter"
    if fault.endswith("symlink"):
        write_adapter(tmp_path / "external")
        entry.symlink_to(tmp_path / fault.split()[0])
    else:
        write_adapter(entry).chmod(0o100 if fault == "unreadable" else 0o400)

    recorded = run_unprivileged("manifest", model_directory, "-o", tmp_path / "new.json")
    assert (recorded.exit_code, "adapter" in recorded.stderr, (tmp_path / "new.json").exists()) == (2, True, False)
    verified = run_unprivileged("verify", manifest_path, "--files", model_directory, "--json")
    assert any("adapter" in str(check) for check in verified.json["checks"] if check["status"] != "ok")
    assert run_unprivileged("diff", model_directory, clean_copy).exit_code == 1
    assert run_unprivileged("diff", model_directory, model_directory).exit_code in (2, 3)
