"""Interprets obstore's errors. It has few exception classes, so most facts are parsed from the message."""

import re
from collections.abc import Iterable

from obstore import exceptions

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
# The URL paths from which AWS, Google and Azure instances fetch the credentials of their role.
_ROLE_LOOKUP = re.compile(
    r"/latest/api/token|/latest/meta-data/iam/|/computeMetadata/v1/|/metadata/identity/oauth2/"
)


class ObstoreFailure:
    """A failed call to obstore.

    Never show obstore's own message: it can contain signed URLs, and access keys that the server echoed. Use
    `explain` instead.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = error
        self._text = str(error)
        self.code = self._find(r"<Code>(\w+)</Code>")
        """The service's own name for the error, such as `SlowDown`."""

    def _find(self, pattern: str) -> str | None:
        found = re.search(pattern, self._text)
        return found[1] if found else None

    @property
    def status(self) -> int | None:
        """The HTTP status code, or None if the server did not respond."""
        if _WRONG_REGION in self._text:
            return 301
        if digits := self._find(r"status code: (\d{3})"):
            return int(digits)
        if isinstance(self._error, FileNotFoundError | exceptions.NotFoundError):
            return 404
        return None

    @property
    def is_role_lookup(self) -> bool:
        """Whether the failed request was for an instance's credentials, rather than for data."""
        return _ROLE_LOOKUP.search(self._text) is not None

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        if self.status is None or self.status >= 500:
            return True
        # S3 reports a stalled upload as status 400 with this code. Other services use 408.
        return self.status in (408, 429) or self.code == "RequestTimeout"

    @property
    def seconds_retried(self) -> float:
        """The time that obstore has already spent on its own retries of the request."""
        return float(self._find(r" in ([\d.]+)s, after \d+ retries") or 0)

    @property
    def unlistable_key(self) -> str | None:
        """The object key that made a listing fail because obstore rejects it as a path, such as `a//b`."""
        with_empty_segment = self._find(r'"([^\n]*?)" contained empty path segment')
        return with_empty_segment or self._find(r'Error parsing Path "([^\n]*?)": ')

    def explain(self, options: Iterable[tuple[str, str]]) -> str:
        """Describe the cause in a few words, without any of the values in `options`."""
        if self.is_role_lookup:
            return "no credentials were found"
        if status := self._find(r"status code: (\d{3}[A-Za-z ]*)"):
            answer = f"the server answered {status.strip()}"
            return f"{answer} ({self.code})" if self.code else answer
        for marker, cause in _CAUSES.items():
            if marker in self._text:
                return cause
        line = re.sub(r"\w+://\S+", "the server", self._text.partition("\n")[0])
        # Redact the longest values first, because one value may contain another.
        for key, value in sorted(options, key=lambda option: -len(option[1])):
            line = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", f"<{key}>", line)
        return line[:200]
