"""Downloads archives from the user's package index. None of their code is run."""

import ast
import atexit
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, cast, override

import httpx2
import unearth
from unearth.auth import MultiDomainBasicAuth
from unearth.collector import LinkCollectError
from unearth.fetchers import Fetcher, PyPIClient

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.fetch.credentials import check_request_credentials, disable_proxy_for_loopback, redact_url
from samebits._pinned.fetch.retry import TRANSIENT_STATUS_CODES, RetryPolicy, check_status, classify_request_errors
from samebits._pinned.fetch.web import TIMEOUT, download_with_client
from samebits._pinned.runtime import process


class _IndexClient(PyPIClient):
    """Fetches index pages under the retry policy."""

    server_error: Unavailable | None = None
    """The failure of an index that was skipped because it kept responding with a transient status."""

    @override
    def get(self, url: httpx2.URL | str, **options: Any) -> httpx2.Response:
        resource, response = redact_url(str(url)), None

        def attempt_request() -> httpx2.Response:
            nonlocal response
            with classify_request_errors(resource):
                response = PyPIClient.get(self, url, **options)
            # unearth handles the other statuses: a 404 means that this index lacks the package.
            if response.status_code in TRANSIENT_STATUS_CODES:
                check_status(resource, response)
            return response

        try:
            return RetryPolicy(resource).run(attempt_request)
        except Unavailable as error:
            if response is None:
                raise
            self.server_error = error
            raise LinkCollectError(str(error)) from None


def download_archive(package: str, file_name: str, directory: Path) -> Path:
    """Download the archive `file_name` of `package` into `directory`, and return its path."""
    finder = create_package_finder()
    client, target = cast(_IndexClient, finder.session), directory / file_name
    try:
        links = [candidate.link for candidate in finder.find_all_packages(package, allow_yanked=True)]
    except httpx2.HTTPError as error:
        raise Unavailable(f"{file_name}: the package index cannot be reached: {error}") from None
    for link in links:
        if link.filename == file_name:
            if link.is_file:
                return Path(shutil.copyfile(link.file_path, target))
            return download_with_client(client, link.normalized, target, file_name)
    raise client.server_error or Unavailable(f"{file_name}: the package index has no such file for {package}")


def create_package_finder() -> unearth.PackageFinder:
    """Return a finder for the indexes and links in the user's pip configuration."""
    settings: dict[str, list[str]] = {}
    config_lines = process.run_command([sys.executable, "-m", "pip", "config", "list"]).splitlines()
    for section in ("global.", "install.", ":env:."):
        for line in config_lines:
            if line.startswith(section):
                key, _, value = line.removeprefix(section).partition("=")
                settings[key] = ast.literal_eval(value).split()
    primary_urls = settings.get("index-url") or [source["url"] for source in unearth.PackageFinder().sources]
    index_urls = primary_urls + settings.get("extra-index-url", [])
    find_links = settings.get("find-links", [])
    for url in index_urls + find_links:
        with suppress(httpx2.InvalidURL):
            disable_proxy_for_loopback(httpx2.URL(url))
    client = _IndexClient(
        trusted_hosts=settings.get("trusted-host", []),
        auth=MultiDomainBasicAuth(index_urls=index_urls),
        timeout=TIMEOUT,
        follow_redirects=True,
        event_hooks={"request": [check_request_credentials]},
    )
    atexit.register(client.close)
    return unearth.PackageFinder(
        cast(Fetcher, client), index_urls=index_urls, find_links=find_links, ignore_compatibility=True
    )
