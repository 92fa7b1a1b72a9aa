"""Repeats a call to object storage until it succeeds, cannot succeed, or has failed for `retry_seconds`.

The time counts from the first failure, so a call that has worked for minutes keeps its whole allowance.

A read is one request, and is repeated here alone. A listing has pages and an upload has parts, which only
obstore can repeat one by one, so their clients retry too. What it does not retry (an answer that ends early,
S3's `RequestTimeout`) arrives here, and the call starts again. Time that it spent on retries counts as ours.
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
from batchserver.storage.failures import Failure

T = TypeVar("T")

_THROTTLED = (429, 503)
_jitter = random.SystemRandom()


class Retrier:
    """Thread-safe."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def run(self, attempt: Callable[[], T], verb: str, url: str) -> T:
        """`verb` and `url` are for messages: "cannot read s3://..."."""
        failing_since = None
        pause = FIRST_PAUSE
        while True:
            try:
                return attempt()
            except (exceptions.BaseError, OSError, ValueError) as error:
                failure = Failure(error)
                is_misuse = isinstance(
                    error, ValueError | exceptions.InvalidPathError | exceptions.NotSupportedError
                )
            # Outside the handler, so that no traceback shows obstore's text.
            complaint = f"cannot {verb} {url}: {failure.explain(self._bucket.options)}"
            if verb == "list" and (key := failure.unlistable_key):
                raise CannotList(
                    f"cannot list {url}: the key {key!r} in it is no plain path; "
                    "rename that object, or name the files one by one or with braces"
                )
            if is_misuse:
                raise ConfigError(f"{complaint}; use a plain path on a server that answers range requests")
            if failure.status == 404 and not failure.is_role_lookup:
                raise missing_file(url)
            if not failure.may_pass:
                refused_listing = verb == "list" and failure.status in (401, 403)
                error_class = CannotList if refused_listing else ReadError
                raise error_class(f"{complaint}; {_fix(failure)}")

            if failing_since is None:
                failing_since = time.monotonic() - failure.seconds_retried
            waited = time.monotonic() - failing_since
            if waited >= self._bucket.retry_seconds:
                raise ReadError(f"{complaint} (tried for {waited:.0f} s); {_fix(failure)}")
            time.sleep(min(pause * _jitter.uniform(0.5, 1), self._bucket.retry_seconds - waited))
            pause = min(2 * pause, LONGEST_PAUSE)


def _fix(failure: Failure) -> str:
    if failure.is_role_lookup:
        return "give them in storage_options or the environment; a public bucket needs `skip_signature: true`"
    if failure.status in _THROTTLED:
        return "check the service, or raise retry_seconds in storage_options"
    if failure.may_pass:
        return "check the service and storage_options"
    return "check the credentials and region in storage_options"
