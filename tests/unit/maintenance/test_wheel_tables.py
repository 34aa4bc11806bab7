"""Nix's wheel tables match the locks."""

import shutil

from samebits._pinned.maintenance.nix_wheels import WHEEL_TABLES_DIRECTORY, list_stale_locks


def test_wheel_tables_are_current():
    assert list_stale_locks() == [], "run `nox -s pin -- locks`"


def test_wheel_table_for_other_python_is_stale(tmp_path, monkeypatch):
    tables_directory = shutil.copytree(WHEEL_TABLES_DIRECTORY, tmp_path / "wheels")
    path = tables_directory / "text.toml"
    path.write_text(path.read_text().replace('python = "3.', 'python = "2.'))
    monkeypatch.setattr("samebits._pinned.maintenance.nix_wheels.WHEEL_TABLES_DIRECTORY", tables_directory)
    assert list_stale_locks() == ["text"]
