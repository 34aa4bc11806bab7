"""Accessors for what a build did: its progress lines and its store entries."""

import json
import re


def list_executed_steps(outcome):
    """Return the steps that the command started, in order."""
    return re.findall(r"(?m)^\[\d+/\d+\] (\S+): started", outcome.stderr)


def find_store_entry(cache_root, step_record):
    """Return the path of the store entry for a step of a manifest."""
    paths = (cache_root / "store/steps").iterdir()
    return next(path for path in paths if json.loads(path.read_bytes())["result"]["key"] == step_record["key"])
