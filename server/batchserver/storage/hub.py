"""Datasets on the Hugging Face Hub, named `hf://datasets/ORG/NAME[@REVISION][/PATH]`.

The Hub allows too few requests to train from, so it is not a `Store`. `huggingface_hub` downloads the files
into its own cache, where each commit has a folder, and they are then read like any local files.
"""

import glob
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from batchserver.core.errors import ConfigError

logger = logging.getLogger(__name__)

_NAME = re.compile(
    r"hf://datasets/(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[\w-]+|[^/]+))?(?:/(?P<path>.*))?",
    re.IGNORECASE | re.ASCII | re.DOTALL,
)
_TOO_MANY_REQUESTS = 429
_RATE_LIMIT_TRIES = 6
_LONGEST_WAIT_SECONDS = 300  # The Hub counts requests in windows of five minutes.
_Result = TypeVar("_Result")


def is_hub_name(location: str) -> bool:
    return location.lower().startswith("hf://")


class HubName(NamedTuple):
    repository: str
    revision: str
    path: str
    """A file, a folder or a pattern within the repository. It is empty for the whole repository."""

    @classmethod
    def parse(cls, location: str) -> "HubName":
        match = _NAME.fullmatch(location.strip())
        revision = unquote(match["revision"] or "main") if match else ""
        if not match or ".." in f"{revision}/{match['path']}".split("/") or revision.startswith("/"):
            raise ConfigError(
                f"{location.partition('?')[0]!r:.200} does not name a dataset on the Hub; "
                "write hf://datasets/ORG/NAME, and then optionally @REVISION and /PATH"
            )
        revision = "refs/convert/parquet" if revision == "~parquet" else revision
        return cls(match["repository"], revision, (match["path"] or "").strip("/"))

    @property
    def reference(self) -> str:
        """The key under which a snapshot records the commit that the revision had."""
        return f"{self.repository}@{self.revision}"


class Commit:
    """One commit of a dataset's repository. Its errors are `ConfigError`s, which never contain the token."""

    def __init__(self, repository: str, sha: str) -> None:
        self.repository = repository
        self.sha = sha
        cache = os.path.realpath(os.path.expanduser(_library().constants.HF_HUB_CACHE))
        self._cache_name = "--".join(["datasets", *repository.split("/")])
        self._lock_path = os.path.join(cache, ".locks", self._cache_name, "batchserver.lock")
        self.folder = os.path.join(cache, self._cache_name, "snapshots", sha)
        """Where the commit's files are, once they have been downloaded."""

    @classmethod
    def of(cls, name: HubName) -> "Commit":
        """Ask the Hub for the revision's commit. If it cannot answer, take the commit that it last gave."""
        hub = _library()

        def resolve(offline: bool) -> "Commit":
            keys = {"repo_type": "dataset", "revision": name.revision, "local_files_only": offline}
            return cls(name.repository, hub.HfApi().resolve_revision(name.repository, **keys).resolved)

        def resolve_or_use_cache() -> "Commit":
            try:
                return resolve(hub.constants.HF_HUB_OFFLINE)
            except hub.errors.HfHubHTTPError as error:
                if error.response.status_code == _TOO_MANY_REQUESTS:
                    with suppress(hub.errors.RevisionResolutionError):
                        return resolve(offline=True)
                raise

        with _explaining(name.reference):
            return _waiting_out_rate_limits(resolve_or_use_cache)

    def files(self) -> dict[str, int]:
        """Return the size of each file in the commit, by its path."""
        hub = _library()
        keys = {"repo_type": "dataset", "revision": self.sha}
        with _explaining(f"{self.repository}@{self.sha}"):
            try:
                entries = hub.get_cached_repo_tree(self.repository, **keys)
            except hub.errors.CachedRepoTreeNotFoundError:
                entries = _waiting_out_rate_limits(
                    lambda: list(hub.HfApi().list_repo_tree(self.repository, recursive=True, **keys))
                )
            return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}

    def download(self, sizes: Mapping[str, int], unwanted: list[str]) -> None:
        """Download those of the files in `sizes` that the cache lacks. `unwanted` are all the other files."""
        if not self._missing(sizes):
            return
        from filelock import FileLock

        # The library tests every file against every pattern, so it gets the shorter of the two lists.
        key, paths = (
            ("allow_patterns", sizes) if len(sizes) < len(unwanted) else ("ignore_patterns", unwanted)
        )
        keys = {"repo_type": "dataset", "revision": self.sha, key: [*map(glob.escape, paths)] or None}
        # Ranks that start together take turns, so that only the first one sends requests.
        with _explaining(f"{self.repository}@{self.sha}"), FileLock(self._lock_path):
            if missing := self._missing(sizes):
                megabytes = sum(sizes[path] for path in missing) / 1e6
                logger.info("downloading %d files, %.0f MB, of %s", len(missing), megabytes, self.repository)
                _waiting_out_rate_limits(lambda: _library().snapshot_download(self.repository, **keys))

    def _missing(self, sizes: Mapping[str, int]) -> list[str]:
        return [path for path in sizes if not os.path.exists(os.path.join(self.folder, path))]


def _library() -> ModuleType:
    try:
        import huggingface_hub
        from huggingface_hub import constants, errors, get_cached_repo_tree  # noqa: F401
    except ImportError:
        raise ConfigError("hf:// needs huggingface_hub 1.26 or later; install the `hub` extra") from None
    return huggingface_hub


def _waiting_out_rate_limits(request: Callable[[], _Result]) -> _Result:
    """Call `request`, and call it again after a pause if the Hub limits the rate.

    The library does not retry the lookup of a revision. Older versions do not retry a listing either.
    """
    for attempt in range(_RATE_LIMIT_TRIES):
        try:
            return request()
        except _library().errors.HfHubHTTPError as error:
            if error.response.status_code != _TOO_MANY_REQUESTS:
                raise
            stated = error.response.headers.get("Retry-After", "")
        seconds = min(int(stated) if stated.isdecimal() else 3**attempt, _LONGEST_WAIT_SECONDS)
        logger.warning("the Hub limits the rate of requests; asking again in %d s", seconds)
        time.sleep(seconds)
    return request()


@contextmanager
def _explaining(reference: str) -> Iterator[None]:
    """Turn the library's errors into one line with the fix. Its own texts may quote a signed URL."""
    errors = _library().errors
    try:
        yield
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.RevisionNotFoundError):
            problem = "there is no such revision; correct the text after @"
        elif isinstance(error, errors.GatedRepoError):
            problem = "it is gated; accept its terms on the Hub, and set HF_TOKEN or run `hf auth login`"
        elif isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
            problem = (
                "the Hub denies that it exists; correct the name, or set HF_TOKEN or run `hf auth login`"
            )
        elif status == _TOO_MANY_REQUESTS:
            problem = "the Hub limits the rate of requests; set HF_TOKEN, or start again in five minutes"
        elif isinstance(error, OSError) and error.errno:
            problem = f"its cache cannot be written: {error.strerror}; set HF_HUB_CACHE to another folder"
        else:
            problem = (
                f"it is not all in the cache, and the request failed ({status or type(error).__name__}); "
                "start again with access to the Hub. The files that are finished will be kept"
            )
        raise ConfigError(f"cannot download hf://datasets/{reference}: {problem}") from None
