import json

import pytest

from tests.support.kvist import write_kvist_release


@pytest.fixture(scope="session")
def kvist_text(tmp_path_factory, toolchain):
    return write_kvist_release(tmp_path_factory.mktemp("twig"), toolchain).read_text()


@pytest.fixture
def kvist_record(kvist_text):
    """A mutable copy of a manifest in Kvist's format."""
    return json.loads(kvist_text)
