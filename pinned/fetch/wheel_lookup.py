"""Looks up locked wheels in the user's package index, without downloading them."""

import re
from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from unearth import Link, PackageFinder, TargetPython
from unearth.collector import collect_links_from_location

from samebits._pinned.fetch.pypi import create_package_finder
from samebits._pinned.runtime.interpreters import Interpreter
from samebits._pinned.runtime.parallel import map_in_threads

_MAX_CONCURRENT_REQUESTS = 16


def find_unconfirmed_entries(entries: Sequence[str], interpreter: Interpreter) -> list[str]:
    """Return the lock entries for which the index does not list a locked wheel for `interpreter`.

    After a failed request no more are made, and the remaining entries are unconfirmed too.
    """
    finder = create_package_finder()
    finder.ignore_compatibility = False
    finder.target_python = TargetPython(interpreter.version, [interpreter.wheel_abi], "cp")
    version = ".".join(map(str, interpreter.version))
    markers = {"python_version": version.rpartition(".")[0], "python_full_version": version}
    errors: list[Exception] = []

    def is_confirmed(entry: str) -> bool:
        requirement = Requirement(entry.partition("--hash")[0].strip())
        if requirement.marker and not requirement.marker.evaluate(markers):
            return True
        locked_digests = re.findall(r"--hash=sha256:(\w+)", entry)
        try:
            links = _list_compatible_links(finder, requirement)
            return not errors and any(_may_be_locked_wheel(link, locked_digests) for link in links)
        except Exception as error:
            # The caller asks pip, which may support a proxy or credentials that this client does not.
            errors.append(error)
            return False

    confirmations = map_in_threads(is_confirmed, entries, _MAX_CONCURRENT_REQUESTS)
    return [entry for entry, confirmed in zip(entries, confirmations, strict=True) if not confirmed]


def _list_compatible_links(finder: PackageFinder, requirement: Requirement) -> Iterator[Link]:
    """Like `find_matches`, which is four times slower because it evaluates the files of every version."""
    evaluator = finder.build_evaluator(requirement.name, allow_yanked=True)
    (specifier,) = requirement.specifier
    for source in finder.sources:
        url, is_index = source["url"], source["type"] == "index"
        if is_index:
            url = f"{url.rstrip('/')}/{canonicalize_name(requirement.name)}/"
        location = Link(url) if "://" in url else Link.from_path(url)
        for link in collect_links_from_location(finder.session, location, expand=not is_index):
            package = evaluator.evaluate_link(link) if f"-{specifier.version}" in link.url else None
            if package and package.version and specifier.contains(package.version, prereleases=True):
                yield link


def _may_be_locked_wheel(link: Link, locked_digests: list[str]) -> bool:
    """An index need not list digests."""
    listed_digests = (link.hash_option or {}).get("sha256")
    return link.is_wheel and (not listed_digests or listed_digests[0] in locked_digests)
