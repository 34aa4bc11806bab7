import pytest

from samebits._reproduce.steps import get_step_class, list_builtin_kinds, list_step_kinds
from tests.support.plugins import build_metadata, write_files
from tests.support.probe import Probe

PROBE = "tests.support.probe:Probe"


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install_metadata(name, **entry_points):
        monkeypatch.syspath_prepend(write_files(tmp_path / name, build_metadata(name, "1.0", entry_points)))

    return install_metadata


def test_plugin_adds_kind(install_plugin):
    install_plugin("acme", custom=PROBE)
    assert list_step_kinds() == [*list_builtin_kinds(), "custom"]
    assert (get_step_class("custom"), Probe.plugin.distribution) == (Probe, "acme")


def test_plugin_cannot_replace_builtin_kind(install_plugin):
    builtin_class = get_step_class("join")
    install_plugin("acme", join=PROBE)
    assert (get_step_class("join"), builtin_class.plugin) == (builtin_class, None)
    assert list_step_kinds() == list(list_builtin_kinds())


def test_rejects_kind_with_two_providers(install_plugin):
    install_plugin("acme", custom=PROBE)
    install_plugin("other", custom=PROBE)
    with pytest.raises(ValueError, match=r"acme.*other"):
        get_step_class("custom")


@pytest.mark.parametrize("target", ["absent_module:Step", "json:loads", "pathlib:Path", "samebits.steps:Step"])
def test_rejects_invalid_entry_point(install_plugin, target):
    install_plugin("acme", custom=target)
    with pytest.raises(ValueError, match="acme"):
        get_step_class("custom")


@pytest.mark.parametrize("kind", [PROBE, "../probe.py", "_model_base"])
def test_kind_is_never_an_import_path(kind):
    with pytest.raises(ValueError, match="kind"):
        get_step_class(kind)
