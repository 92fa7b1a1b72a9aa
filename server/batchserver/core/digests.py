"""Digests of JSON values. Fingerprints, signatures and stored keys are made of them, so they are frozen."""

import hashlib
import json
from typing import Any

canonical_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False).encode


def digest_of(value: Any) -> str:
    """32 hex digits that depend on the value alone, not on the order of its dicts."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:32]
