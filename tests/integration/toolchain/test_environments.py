import os
import re
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.interpreters import CURRENT_INTERPRETER
from samebits._pinned.toolchain import environments
from tests.support.models import compute_sha256

EMPTY_FILE_DIGEST = "47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A function that installs from a wheel directory with no index. `locked` has each package's digests."""
    monkeypatch.setattr(environments, "LOCKS_DIRECTORY", tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))

    def install_lock(locked):
        hashes = {name: " ".join(f"--hash=sha256:{digest}" for digest in digests) for name, digests in locked.items()}
        (tmp_path / "test.txt").write_text(
            "".join(f"{name}==1.0 \\\n    {hash_options}\n" for name, hash_options in hashes.items())
        )
        directory = environments.provide_environment(Cache(tmp_path / "cache"), "test")
        return sorted(path.name.removesuffix(".dist-info") for path in directory.glob("*.dist-info"))

    return install_lock


def write_wheel(directory, name, version="1.0", file="__init__.py"):
    with zipfile.ZipFile(path := directory / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        dist_info = f"{name}-{version}.dist-info"
        archive.writestr(f"{name}/{file}", "")
        archive.writestr(f"{dist_info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{dist_info}/RECORD", f"{name}/{file},sha256={EMPTY_FILE_DIGEST},0\n")
    return compute_sha256(path)


def test_wrong_wheel_digest_leaves_no_environment(install, tmp_path):
    actual = write_wheel(tmp_path, "tool")
    with pytest.raises(Unavailable, match=actual):
        install({"tool": ["0" * 64]})
    assert not list(tmp_path.glob("cache/environments/*"))


@pytest.mark.parametrize("needs_cuda", [True, False])
def test_installs_cuda_libraries_only_if_torch_needs_them(install, tmp_path, needs_cuda):
    torch = write_wheel(tmp_path, "torch", file="lib/libtorch_cuda.so" if needs_cuda else "__init__.py")
    installed = install({"nvidia-blas": [write_wheel(tmp_path, "nvidia_blas")], "torch": [torch]})
    assert installed == ["nvidia_blas-1.0"] * needs_cuda + ["torch-1.0"]


def test_reinstalls_damaged_but_not_touched_environment(install, tmp_path):
    locked = {"tool": [write_wheel(tmp_path, "tool")]}
    install(locked)
    (module,) = tmp_path.glob("cache/environments/test-*/tool/__init__.py")
    module.touch()
    mtime = module.stat().st_mtime_ns
    install(locked)
    assert module.stat().st_mtime_ns == mtime
    module.write_text("damaged")
    install(locked)
    assert module.read_text() == ""


def test_extended_ca_bundle_is_kept(install, tmp_path):
    locked = {"certifi": [write_wheel(tmp_path, "certifi", file="cacert.pem")]}
    install(locked)
    (bundle,) = tmp_path.glob("cache/environments/test-*/certifi/cacert.pem")
    bundle.write_text("a proxy's certificate")
    install(locked)
    assert bundle.read_text() == "a proxy's certificate"


@pytest.fixture
def check_installable(tmp_path, monkeypatch):
    """Check a lock against an index on loopback. Returns the paths that were requested."""
    (directory := tmp_path / "index/tool").mkdir(parents=True)
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def log_message(self, *_):
            pass

    def check_lock(tag, *, is_locked=True, is_reachable=True):
        digest = write_wheel(directory, "tool")
        name = (directory / "tool-1.0-py3-none-any.whl").rename(directory / f"tool-1.0-{tag}.whl").name
        (directory / "index.html").write_text(f'<a href="{name}#sha256={digest}">{name}</a>')
        (tmp_path / "test.txt").write_text(
            f"other==1.0 ; python_version < '3' --hash=sha256:{digest}\n"
            f"tool==1.0 --hash=sha256:{digest if is_locked else '0' * 64}\n"
        )
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory.parent)) as server:
            monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}")
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                if not is_reachable:
                    server.shutdown()
                    server.server_close()
                environments.require_installable(Cache(tmp_path / "cache"), [("test", CURRENT_INTERPRETER)])
            finally:
                server.shutdown()
        return requests

    monkeypatch.setattr(environments, "LOCKS_DIRECTORY", tmp_path)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return check_lock


def test_installability_check_downloads_nothing(check_installable):
    assert check_installable("py3-none-any") == ["/tool/"]


@pytest.mark.parametrize(
    ("tag", "options"),
    [("cp39-cp39-any", {}), ("py3-none-any", {"is_locked": False}), ("py3-none-any", {"is_reachable": False})],
    ids=["other-python", "other-digest", "unreachable"],
)
def test_uninstallable_environment_is_unavailable(check_installable, tag, options):
    with pytest.raises(Unavailable):
        check_installable(tag, **options)


@pytest.mark.parametrize("lock", sorted(environments.LOCKS_DIRECTORY.glob("*.txt")), ids=lambda path: path.stem)
def test_lock_has_only_names_versions_and_digests(lock):
    for entry in lock.read_text().replace("\\\n", "").splitlines():
        assert re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+?)?( +--hash=sha256:[0-9a-f]{64})+", entry)
