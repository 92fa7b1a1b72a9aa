"""Retries a call to object storage until it succeeds, fails permanently, or has failed for `retry_seconds`.

The time is measured from the first failure, so a call that has worked for minutes still gets all its retries.

A read is a single request, and only this module retries it. A listing has pages and an upload has parts,
which only obstore can retry individually, so their clients retry too. If obstore does not retry an error (a
truncated response, or S3's `RequestTimeout`), this module restarts the whole call. The time that obstore
spent on retries counts towards `retry_seconds`.
"""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from obstore import exceptions

from batchserver.core.errors import ConfigError, ReadError
from batchserver.storage.base import CannotList
from batchserver.storage.changes import missing_file
from batchserver.storage.clients import FIRST_PAUSE, LONGEST_PAUSE, Bucket
from batchserver.storage.failures import ObstoreFailure

T = TypeVar("T")

_THROTTLED = (429, 503)
_MISUSE_ERRORS = (ValueError, exceptions.InvalidPathError, exceptions.NotSupportedError)
_jitter = random.SystemRandom()


def call_with_retries(bucket: Bucket, attempt: Callable[[], T], verb: str, url: str) -> T:
    """Return the result of `attempt`. Errors start with `verb` and `url`, as in "cannot read s3://..."."""
    failing_since = None
    pause = FIRST_PAUSE
    while True:
        try:
            return attempt()
        except (exceptions.BaseError, OSError, ValueError) as error:
            failure = ObstoreFailure(error)
            is_misuse = isinstance(error, _MISUSE_ERRORS)
        # Raise outside the handler, so that no traceback shows obstore's message, which may hold secrets.
        message = f"cannot {verb} {url}: {failure.explain(bucket.options)}"
        if verb == "list" and (key := failure.unlistable_key):
            raise CannotList(
                f"cannot list {url}: the key {key!r} in it is not a valid path; "
                "rename that object, or name the files one by one or with braces"
            )
        if is_misuse:
            raise ConfigError(f"{message}; use a plain path on a server that answers range requests")
        if failure.status == 404 and not failure.is_role_lookup:
            raise missing_file(url)
        if not failure.is_transient:
            error_class = CannotList if verb == "list" and failure.status in (401, 403) else ReadError
            raise error_class(f"{message}; {_advice(failure)}")

        if failing_since is None:
            failing_since = time.monotonic() - failure.seconds_retried
        waited = time.monotonic() - failing_since
        if waited >= bucket.retry_seconds:
            raise ReadError(f"{message} (tried for {waited:.0f} s); {_advice(failure)}")
        time.sleep(min(pause * _jitter.uniform(0.5, 1), bucket.retry_seconds - waited))
        pause = min(2 * pause, LONGEST_PAUSE)


def _advice(failure: ObstoreFailure) -> str:
    if failure.is_role_lookup:
        return "give them in storage_options or the environment; a public bucket needs `skip_signature: true`"
    if failure.status in _THROTTLED:
        return "check the service, or raise retry_seconds in storage_options"
    if failure.is_transient:
        return "check the service and storage_options"
    return "check the credentials and region in storage_options"
