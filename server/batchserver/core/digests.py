"""Digests of JSON values. Fingerprints, signatures and stored keys use them, so they must never change."""

import hashlib
import json
from typing import Any

canonical_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False).encode


def digest_of(value: Any) -> str:
    """Return 32 hex digits that identify the value. The order of keys in its dicts has no effect."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:32]
