"""Makes `storage_options` win over the environment.

obstore reads the provider's environment variables first, and lays our options over them key by key. That is
not enough where a variable sets another key with a higher rank, or adds a secret to credentials that are
complete without it. The environment cannot be hidden from obstore, since other threads are using it, so each
such variable is outranked here.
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
# Options, and the variable that obstore prefers to each whatever it is told.
_OUTRANKED_BY = {
    "web_identity_token_file": "AWS_ACCESS_KEY_ID",
    "service_account": "GOOGLE_BEARER_TOKEN",
    "service_account_key": "GOOGLE_BEARER_TOKEN",
    "service_account_path": "GOOGLE_BEARER_TOKEN",
}


def plain_key(key: str) -> str:
    """obstore takes each key with or without its provider's name in front."""
    return _PROVIDER_PREFIX.sub("", key)


def open_bucket(origin: str, options: Mapping[str, str], **settings: Any) -> Any:
    """An obstore client of `scheme://bucket`. `settings` are keywords that every provider takes."""
    given = {plain_key(key): value for key, value in options.items()}
    for key, variable in _OUTRANKED_BY.items():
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
        return S3Store(bucket, config=config, credential_provider=_own_s3_keys(given), **settings)
    if scheme != "gs" and "credential_type" not in given:
        for key, credential_type in _AZURE_CREDENTIAL_TYPES.items():
            if key in given:
                config.setdefault("credential_type", credential_type)
    return from_url(origin, config=config or None, **settings)


def _own_s3_keys(given: Mapping[str, str]) -> Any:
    """A provider of the options' keys alone, if obstore would add the session token of other keys."""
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
