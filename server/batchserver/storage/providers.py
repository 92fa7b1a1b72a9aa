"""Creates obstore's clients for S3, Google Cloud and Azure, letting options override the environment.

obstore reads the provider's environment variables, and then applies our options key by key. That is not
enough when a variable sets a different key that has higher precedence, or adds a secret to credentials that
are already complete. We cannot clear the environment temporarily, because other threads use it. So this
module overrides each such variable explicitly, or raises an error if obstore allows no override.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from obstore.store import S3Store, from_url

from batchserver.core.errors import ConfigError

SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl")

_PROVIDER_PREFIX = re.compile(r"^(aws|azure_storage|azure|google)_")
_AZURE_CREDENTIAL_TYPES = {
    "token": "bearer_token",
    "bearer_token": "bearer_token",
    "account_key": "access_key",
    "access_key": "access_key",
    "master_key": "access_key",
    "client_secret": "client_secret",
    "sas_key": "sas_token",
    "sas_token": "sas_token",
}
# For each of these options, obstore always prefers the environment variable.
_OVERRIDING_VARIABLES = {
    "web_identity_token_file": "AWS_ACCESS_KEY_ID",
    "service_account": "GOOGLE_BEARER_TOKEN",
    "service_account_key": "GOOGLE_BEARER_TOKEN",
    "service_account_path": "GOOGLE_BEARER_TOKEN",
}


def unprefixed_key(key: str) -> str:
    """Remove a provider's prefix, such as `aws_`. obstore accepts each key with or without it."""
    return _PROVIDER_PREFIX.sub("", key)


def open_bucket(origin: str, options: Mapping[str, str], **settings: Any) -> Any:
    """Return an obstore client for `scheme://bucket`. `settings` are keywords that all providers accept."""
    given = {unprefixed_key(key): value for key, value in options.items()}
    for key, variable in _OVERRIDING_VARIABLES.items():
        if key in given and variable in os.environ:
            raise ConfigError(f"{origin}: ${variable} would be used in place of `{key}`; unset one of them")
    scheme, _, bucket = origin.partition("://")
    config: Any = dict(options)
    if scheme in ("s3", "s3a"):
        endpoint = given.get("endpoint") or given.get("endpoint_url")
        if endpoint and "endpoint_url_s3" not in given:
            config["aws_endpoint_url_s3"] = endpoint
        if "access_key_id" in given and "skip_signature" not in given:
            config["skip_signature"] = "false"
        return S3Store(bucket, config=config, credential_provider=_s3_credential_provider(given), **settings)
    if scheme != "gs" and "credential_type" not in given:
        for key, credential_type in _AZURE_CREDENTIAL_TYPES.items():
            if key in given:
                config.setdefault("credential_type", credential_type)
    return from_url(origin, config=config or None, **settings)


def _s3_credential_provider(given: Mapping[str, str]) -> Any:
    """Return a function that supplies only the keys in the options, or None if none is needed.

    Without one, obstore would combine those keys with the environment's session token, which belongs to other
    keys.
    """
    key_id = given.get("access_key_id")
    secret = given.get("secret_access_key")
    if not key_id or not secret or "session_token" in given or "token" in given:
        return None
    # With `access_key_id: ${AWS_ACCESS_KEY_ID}`, the environment's token does belong to these keys.
    if key_id == os.environ.get("AWS_ACCESS_KEY_ID"):
        return None
    if "AWS_SESSION_TOKEN" not in os.environ and "AWS_TOKEN" not in os.environ:
        return None
    return lambda: {"access_key_id": key_id, "secret_access_key": secret, "expires_at": None}
