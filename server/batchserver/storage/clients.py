"""From a URL and `storage_options` to an obstore client, and from its errors to words without secrets."""

import functools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from obstore import exceptions
from obstore.store import HTTPStore, from_url

from batchserver.core.errors import ConfigError

_WEB = ("http", "https")
_BUCKETS = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AZURE_STORAGE_ENDPOINT")
_ENDPOINT_KEY = re.compile(r"(aws_|azure_storage_|azure_|google_)?(endpoint|endpoint_url|base_url)")
# obstore takes these apart from the options of a provider.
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
_FSSPEC_KEYS = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "region_name": "region",
}
_DEFAULTS = {"read_timeout": "10s", "timeout": "10min"}
_RETRY_SECONDS = 30.0
_WRONG_REGION = "redirect without LOCATION"
_CAUSES = {
    _WRONG_REGION: "the bucket is in another region",
    "TimedOut": "it did not answer in time",
    "ConnectionRefused": "the connection was refused",
    "dns error": "its host name is unknown",
    "InvalidCertificate": "its TLS certificate is not trusted",
    "IncompleteBody": "the answer ended early",
    "IncompleteMessage": "the answer ended early",
}


@dataclass(frozen=True)
class Bucket:
    """A bucket, container or web server, and how to reach it. Plain data, so that it can be pickled."""

    origin: str
    options: tuple[tuple[str, str], ...] = field(repr=False)
    retry_seconds: float

    @property
    def is_web(self) -> bool:
        return self.origin.partition(":")[0] in _WEB

    def client(self) -> Any:
        return _client(self, os.getpid())

    def explain(self, error: BaseException) -> str:
        """Why a request failed. obstore's own text quotes signed URLs and the server's echo of the keys."""
        text = str(error)
        if re.search(r"/latest/api/token|/computeMetadata/|/metadata/identity/", text):
            return "no credentials were found (a public bucket needs `skip_signature: true`)"
        if status := re.search(r"status code: (\d{3}[A-Za-z ]*)", text):
            code = re.search(r"<Code>(\w+)</Code>", text)
            return f"the server answered {status[1].strip()}" + (f" ({code[1]})" if code else "")
        for sign, cause in _CAUSES.items():
            if sign in text:
                return cause
        line = re.sub(r"\w+://\S+", "the server", text.partition("\n")[0])
        for key, value in sorted(self.options, key=lambda option: -len(option[1])):
            line = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", f"<{key}>", line)
        return line[:200]


def http_status(error: BaseException) -> int | None:
    if _WRONG_REGION in str(error):
        return 301
    status = re.search(r"status code: (\d{3})", str(error))
    return int(status[1]) if status else None


def locate(url: str, options: Mapping[str, str]) -> tuple[Bucket, str]:
    """The bucket of `url`, and the path within it."""
    scheme, _, rest = url.partition("://")
    scheme = "gs" if scheme.lower() == "gcs" else scheme.lower()
    host, _, path = rest.partition("/")
    if scheme not in (*_WEB, *_BUCKETS):
        raise ConfigError(f"{scheme}:// is not supported; use a path, s3://, gs://, az:// or http(s)://")
    if not host:
        raise ConfigError(f"{url} names no bucket; write it as {scheme}://bucket/folder")
    refuse_secrets(url)
    settings = {_FSSPEC_KEYS.get(key.lower(), key.lower()): str(value) for key, value in options.items()}
    try:
        retry_seconds = float(settings.pop("retry_seconds", _RETRY_SECONDS))
    except ValueError:
        retry_seconds = math.nan
    if not 0 <= retry_seconds < math.inf:
        raise ConfigError("storage_options: retry_seconds must be a number of seconds, such as 30")
    bucket = Bucket(f"{scheme}://{host}", tuple(sorted(settings.items())), retry_seconds)
    bucket.client()  # a mistyped option fails now, not at the first read
    return bucket, (unquote(path) if scheme in _WEB else path).strip("/")


def refuse_secrets(url: str) -> None:
    """URLs appear in messages and in the index, so they may not carry a password or a signature."""
    if re.match(r"https?://[^?]*\?|(?!abfss?:)\w+://[^/]*@", url, re.IGNORECASE):
        shown = re.sub(r"//[^/]*@", "//", url.partition("?")[0])
        raise ConfigError(
            f"{shown}: a URL cannot hold a password or a query; remove it, and put credentials "
            "in storage_options (`authorization` for a web server)"
        )


@functools.lru_cache(maxsize=256)
def _client(bucket: Bucket, _pid: int) -> Any:
    provider = dict(bucket.options)
    http: dict[str, Any] = {**_DEFAULTS}
    for key in _HTTP_CLIENT_KEYS & provider.keys():
        value = provider.pop(key)
        http[key] = f"{value}s" if key.endswith("timeout") and re.fullmatch(r"[\d.]+", value) else value
    endpoints = {key: value for key, value in provider.items() if _ENDPOINT_KEY.fullmatch(key)}
    if bucket.is_web:
        endpoints = {"the URL": bucket.origin}
    elif not endpoints:
        endpoints = {name: os.environ[name] for name in _ENDPOINT_VARIABLES if os.environ.get(name)}
    for key, endpoint in endpoints.items():
        if not re.fullmatch(r"https?://[^\s/]\S*", endpoint):
            raise ConfigError(f"{bucket.origin}: {key} must be a URL that starts with https:// or http://")
        if endpoint.startswith("http://"):
            http.setdefault("allow_http", True)
    # Retries are the store's own, so that one limit covers failed requests and bodies that end early.
    common: dict[str, Any] = {"client_options": http, "retry_config": {"max_retries": 0}}
    try:
        if not bucket.is_web:
            return from_url(bucket.origin, config=provider or None, **common)  # type: ignore[arg-type]
        if "authorization" in provider:
            http["default_headers"] = {"Authorization": provider.pop("authorization")}
        if provider:
            raise ConfigError(
                f"storage_options: {min(provider)!r} does not apply to {bucket.origin}; remove it"
            )
        return HTTPStore.from_url(bucket.origin, **common)
    except exceptions.UnknownConfigurationKeyError as error:
        problem = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(f"storage_options: {problem}; docs/storage.md lists the keys") from None
    except (exceptions.BaseError, ValueError, TypeError, OSError) as error:
        raise ConfigError(
            f"cannot open {bucket.origin}: {bucket.explain(error)}; correct storage_options"
        ) from None
