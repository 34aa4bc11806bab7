"""The signatures and argument validation of the API functions."""

import gc
import inspect
import re

import pytest

import samebits
from samebits._cli import samebits as command_line
from tests.support.cli import ROOT


@pytest.mark.parametrize("name", ["verify", "diff", "derives", "reproduce"])
def test_keywords_match_options_and_docs(name):
    options = {parameter.name for parameter in command_line.commands[name].params}
    output_options = {"as_json", "junit", "markdown", "html", "plan"}
    keywords = set(inspect.signature(getattr(samebits, name)).parameters)
    assert keywords == options - output_options
    (row,) = re.findall(rf"(?m)^\| `{name}\(.*", (ROOT / "docs/reference/python.md").read_text())
    assert keywords <= set(re.findall(r"\w+", row))


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"sample": 0}, "sample"),
        ({"jobs": "2"}, "jobs"),
        ({"seed": 1}, "--sample"),
        ({"digest": "md5"}, "'md5'"),
        ({"attestation": "a.json"}, "--key"),
    ],
)
def test_rejects_invalid_argument(tmp_path, options, expected_text):
    with pytest.raises(samebits.SamebitsError, match=expected_text) as raised:
        samebits.verify(tmp_path, **options)
    assert raised.value.exit_code == 2


@pytest.mark.parametrize("name", ["verify", "audit", "diff", "derives", "reproduce"])
def test_missing_file_raises_samebits_error(name, tmp_path):
    with pytest.raises(samebits.SamebitsError, match="absent"):
        getattr(samebits, name)(*[tmp_path / "absent"] * (1 + (name in ("diff", "derives"))))
    assert gc.isenabled()


def test_every_public_name_resolves():
    assert dir(samebits) == sorted(samebits.__all__)
    assert all(getattr(samebits, name) for name in samebits.__all__)
    assert not hasattr(samebits, "missing")
