"""Downloading and pinning llama.cpp, against a loopback server that serves archives as GitHub does."""

import shutil
import subprocess

import pytest
from click.testing import CliRunner

from samebits._pinned.common.errors import DigestMismatchError, SamebitsError
from samebits._pinned.common.tree_hash import compute_tree_hash
from samebits._pinned.common.validation import parse_toml
from samebits._pinned.maintenance import cli, locks
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.toolchain import environments
from samebits._pinned.toolchain.llama_source import fetch_source_tree
from samebits._pinned.toolchain.pins import PINS_FILE, LlamaPin, Pins
from tests.support.prerequisites import require_program
from tests.support.web import serve_directory


class UpstreamRepository:
    def __init__(self, directory):
        self.tree, self.site = directory / "tree", directory / "site"
        (self.site / "archive").mkdir(parents=True)
        (self.tree / "src").mkdir(parents=True)
        (self.tree / "src/llama.cpp").write_text("int main() {}\n")
        (self.tree / "convert.py").write_text("print()\n")
        (self.tree / "convert.py").chmod(0o755)
        (self.tree / "link").symlink_to("src/llama.cpp")
        self.run_git("init")

    def run_git(self, *arguments):
        identity_options = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        location_options = [f"--git-dir={self.site.with_name('git')}", f"--work-tree={self.tree}"]
        return subprocess.run(
            [require_program("git"), *identity_options, *location_options, *arguments],
            check=True,
            capture_output=True,
            text=True,
        ).stdout

    def publish(self, served_as=None, directory=None):
        self.run_git("add", "--all")
        self.run_git("commit", "--message", "change")
        commit = self.run_git("rev-parse", "HEAD").strip()
        name = served_as or commit
        prefix = directory or f"llama.cpp-{name}"
        self.run_git("archive", f"--prefix={prefix}/", f"--output={self.site}/archive/{name}.tar.gz", "HEAD")
        return commit


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    repository = UpstreamRepository(tmp_path)
    with serve_directory(repository.site) as address:
        monkeypatch.setenv("SAMEBITS_LLAMA_CPP_MIRROR", address)
        yield repository


def test_fetches_pinned_tree(upstream, tmp_path):
    pin = LlamaPin(commit=upstream.publish(), tree=compute_tree_hash(upstream.tree))
    assert (fetch_source_tree(Cache(tmp_path / "cache"), "test", pin) / "link").read_text() == "int main() {}\n"


@pytest.mark.parametrize(
    "change",
    [
        lambda tree: (tree / "src/llama.cpp").write_text("int main() { return 1; }\n"),
        lambda tree: (tree / "src/llama.cpp").chmod(0o755),
        lambda tree: (tree / "extra").touch(),
    ],
    ids=["content", "mode", "another file"],
)
def test_rejects_modified_tree(upstream, tmp_path, change):
    pin = LlamaPin(commit=upstream.publish(), tree=compute_tree_hash(upstream.tree))
    change(upstream.tree)
    upstream.publish(served_as=pin.commit)
    with pytest.raises(DigestMismatchError) as raised:
        fetch_source_tree(Cache(tmp_path / "cache"), "test", pin)
    assert all(digest in str(raised.value) for digest in (pin.tree, compute_tree_hash(upstream.tree)))
    assert not list(tmp_path.glob("cache/llama.cpp/*"))


def test_rejects_html_in_place_of_archive(upstream, tmp_path):
    pin = LlamaPin(commit=upstream.publish(), tree=compute_tree_hash(upstream.tree))
    (upstream.site / f"archive/{pin.commit}.tar.gz").write_text("<html>Sign in</html>")
    with pytest.raises(SamebitsError) as raised:
        fetch_source_tree(Cache(tmp_path / "cache"), "test", pin)
    assert raised.type is SamebitsError


def test_pinning_tag_preserves_other_entries(upstream, tmp_path):
    commit, pins = upstream.publish(served_as="b99999"), shutil.copy(PINS_FILE, tmp_path / "pins.toml")
    assert CliRunner().invoke(cli.pin, ["llama-cpp", "b99999", "--default", "--pins", str(pins)]).exit_code == 0
    updated_pins = Pins.model_validate(parse_toml(pins.read_bytes()))
    assert updated_pins.get_llama_pin(updated_pins.default_llama_cpp) == LlamaPin(
        commit=commit, tree=compute_tree_hash(upstream.tree)
    )
    assert set(PINS_FILE.read_text().splitlines()) - set(pins.read_text().splitlines()) == {
        'default_llama_cpp = "b10355"'
    }


@pytest.mark.parametrize("directory", ["llama.cpp-0.4.1", "llama.cpp"], ids=["GitHub", "mirror"])
def test_pins_version_tag_with_any_top_level_directory(upstream, tmp_path, directory):
    commit, pins = upstream.publish("v0.4.1", directory), shutil.copy(PINS_FILE, tmp_path / "pins.toml")
    assert CliRunner().invoke(cli.pin, ["llama-cpp", "v0.4.1", "--pins", str(pins)]).exit_code == 0
    pin = Pins.model_validate(parse_toml(pins.read_bytes())).get_llama_pin("v0.4.1")
    assert pin == LlamaPin(commit=commit, tree=compute_tree_hash(upstream.tree))


def test_failed_download_leaves_pins_unchanged(upstream, tmp_path):
    pins = shutil.copy(PINS_FILE, tmp_path / "pins.toml")
    assert CliRunner().invoke(cli.pin, ["llama-cpp", "b0", "--pins", str(pins)]).exit_code != 0
    assert pins.read_bytes() == PINS_FILE.read_bytes()


def test_lock_update_keeps_versions_and_digests(tmp_path, monkeypatch):
    for name in ("text.in", "text.txt"):
        shutil.copy(environments.LOCKS_DIRECTORY / name, tmp_path)
    monkeypatch.setattr(locks, "LOCKS_DIRECTORY", tmp_path)
    locks.update_lock("text")
    assert (tmp_path / "text.txt").read_text() == (environments.LOCKS_DIRECTORY / "text.txt").read_text()
