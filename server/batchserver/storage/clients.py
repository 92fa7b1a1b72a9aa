"""Turns a URL and `storage_options` into a `Bucket`, which provides obstore's clients.

Clients are cached in each process. Reads, listings and uploads use different clients, because they need
different retries and timeouts; see `retrying.py`.
"""

import functools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from obstore import exceptions
from obstore.store import HTTPStore

from batchserver.core.errors import ConfigError
from batchserver.core.runtime.resources import usable_cores
from batchserver.storage.failures import ObstoreFailure
from batchserver.storage.providers import SCHEMES, open_bucket, unprefixed_key

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 2.0
_SLOWEST_UPLOAD = 32 << 10
"""In bytes per second. An upload that is at least this fast does not time out."""

_WEB_SCHEMES = ("http", "https")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AZURE_STORAGE_ENDPOINT")
_ENDPOINT_KEYS = ("endpoint", "endpoint_url", "endpoint_url_s3", "base_url")
# obstore takes these options as `client_options`, separately from the provider's options.
_HTTP_CLIENT_KEYS = frozenset(
    {
        "allow_http",
        "allow_invalid_certificates",
        "connect_timeout",
        "default_content_type",
        "http1_only",
        "http2_keep_alive_interval",
        "http2_keep_alive_timeout",
        "http2_keep_alive_while_idle",
        "http2_only",
        "pool_idle_timeout",
        "pool_max_idle_per_host",
        "proxy_ca_certificate",
        "proxy_excludes",
        "proxy_url",
        "randomize_addresses",
        "read_timeout",
        "root_certificate",
        "timeout",
        "user_agent",
    }
)
# obstore's names for the options that fsspec's users know.
_FSSPEC_KEYS = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "region_name": "region",
}
_HTTP_DEFAULTS = {"read_timeout": "10s", "timeout": "10min"}
_RETRY_SECONDS = 30.0
# Each worker process has its own network threads. They only copy bytes, so a few are enough on any node.
_MAX_NETWORK_THREADS = 4


@dataclass(frozen=True)
class Bucket:
    """A bucket, container or web server, with its options. It holds no connection, so it can be pickled."""

    origin: str
    options: tuple[tuple[str, str], ...] = field(repr=False)
    retry_seconds: float

    @property
    def is_web(self) -> bool:
        return self.origin.partition(":")[0] in _WEB_SCHEMES

    def reading_client(self) -> Any:
        """Return a client that never retries."""
        return _client(self, os.getpid(), retries=False, sending_seconds=0)

    def listing_client(self) -> Any:
        """Return a client that retries each failed page of a listing."""
        return _client(self, os.getpid(), retries=True, sending_seconds=0)

    def uploading_client(self, bytes_in_flight: int) -> Any:
        """Return a client that retries each failed part, and allows time to send `bytes_in_flight`.

        obstore's `read_timeout` starts when the request starts, so it must include the time spent sending.
        """
        seconds = bytes_in_flight // _SLOWEST_UPLOAD
        # Rounded up to a power of two, so that a few clients serve all sizes.
        sending_seconds = 1 << seconds.bit_length() if seconds else 0
        return _client(self, os.getpid(), retries=True, sending_seconds=sending_seconds)


def parse_url(url: str, options: Mapping[str, str]) -> tuple[Bucket, str]:
    """Validate `url` and `options`, and return the bucket and the path within it."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme == "gcs":
        scheme = "gs"
    host, _, path = rest.partition("/")
    if scheme not in (*_WEB_SCHEMES, *SCHEMES):
        raise ConfigError(f"{scheme}:// is not supported; use a path, s3://, gs://, az:// or http(s)://")
    if not host:
        raise ConfigError(f"{url} names no bucket; write it as {scheme}://bucket/folder")
    refuse_secrets(url)
    settings = {_FSSPEC_KEYS.get(key.lower(), key.lower()): str(value) for key, value in options.items()}
    retry_seconds = _parse_retry_seconds(settings.pop("retry_seconds", _RETRY_SECONDS))
    bucket = Bucket(f"{scheme}://{host}", tuple(sorted(settings.items())), retry_seconds)
    bucket.reading_client()  # Report a mistyped option now, rather than at the first read.
    if bucket.is_web:
        path = unquote(path)
    return bucket, path.strip("/")


def _parse_retry_seconds(value: str | float) -> float:
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ConfigError("storage_options: retry_seconds must be a number of seconds, such as 30")
    return seconds


def refuse_secrets(url: str) -> None:
    """Raise `ConfigError` if `url` has a password or a query. URLs are logged, and stored in indexes."""
    if re.match(r"https?://[^?]*\?|(?!abfss?:)\w+://[^/]*@", url, re.IGNORECASE):
        shown = re.sub(r"//[^/]*@", "//", url.partition("?")[0])
        raise ConfigError(
            f"{shown}: a URL cannot hold a password or a query; remove it, and put credentials "
            "in storage_options (`authorization` for a web server)"
        )


@functools.lru_cache(maxsize=256)
def _client(bucket: Bucket, _pid: int, *, retries: bool, sending_seconds: int) -> Any:
    """Create a client. It is cached by process ID, because connections do not survive a fork."""
    # obstore reads this at its first request. Otherwise it starts a thread for each core of the node.
    if "TOKIO_WORKER_THREADS" not in os.environ:
        os.environ["TOKIO_WORKER_THREADS"] = str(min(usable_cores(), _MAX_NETWORK_THREADS))
    provider = {key: value for key, value in bucket.options if key not in _HTTP_CLIENT_KEYS}
    http = _http_options(bucket)
    if sending_seconds:
        http["read_timeout"] += f" {sending_seconds}s"  # obstore adds up the terms of a duration.
    retry_config = _retry_config(bucket.retry_seconds, sending_seconds) if retries else {"max_retries": 0}
    try:
        if bucket.is_web:
            return _open_web_server(bucket.origin, provider, http, retry_config)
        return open_bucket(bucket.origin, provider, client_options=http, retry_config=retry_config)
    except exceptions.UnknownConfigurationKeyError as error:
        problem = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(f"storage_options: {problem}; docs/reference/storage.md lists the keys") from None
    except (exceptions.BaseError, ValueError, TypeError, OSError) as error:
        cause = ObstoreFailure(error).explain(bucket.options)
        raise ConfigError(f"cannot open {bucket.origin}: {cause}; correct storage_options") from None


def _http_options(bucket: Bucket) -> dict[str, Any]:
    http: dict[str, Any] = dict(_HTTP_DEFAULTS)
    for key, value in bucket.options:
        if key.endswith("timeout") and re.fullmatch(r"[\d.]+", value):
            value += "s"
        if key in _HTTP_CLIENT_KEYS:
            http[key] = value
    for name, endpoint in _endpoints(bucket).items():
        if not re.fullmatch(r"https?://[^\s/]\S*", endpoint):
            raise ConfigError(f"{bucket.origin}: {name} must be a URL that starts with https:// or http://")
        if endpoint.startswith("http://"):
            http.setdefault("allow_http", True)
    return http


def _endpoints(bucket: Bucket) -> dict[str, str]:
    """Return the endpoints that obstore may use, keyed by the option or variable that sets each."""
    if bucket.is_web:
        return {"the URL": bucket.origin}
    if given := {key: value for key, value in bucket.options if unprefixed_key(key) in _ENDPOINT_KEYS}:
        return given
    return {name: os.environ[name] for name in _ENDPOINT_VARIABLES if os.environ.get(name)}


def _retry_config(retry_seconds: float, sending_seconds: int) -> dict[str, Any]:
    # `retry_timeout` must include the time spent sending, so `max_retries` is what limits fast failures.
    seconds = min(retry_seconds, timedelta(days=1).total_seconds())
    return {
        "max_retries": math.ceil(seconds),
        "retry_timeout": timedelta(seconds=seconds + sending_seconds),
        "backoff": {
            "init_backoff": timedelta(seconds=FIRST_PAUSE),
            "max_backoff": timedelta(seconds=LONGEST_PAUSE),
            "base": 3,
        },
    }


def _open_web_server(origin: str, options: dict[str, str], http: Any, retry_config: Any) -> Any:
    if "authorization" in options:
        http["default_headers"] = {"Authorization": options.pop("authorization")}
    if options:
        raise ConfigError(f"storage_options: {min(options)!r} does not apply to {origin}; remove it")
    return HTTPStore.from_url(origin, client_options=http, retry_config=retry_config)
