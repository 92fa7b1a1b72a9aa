"""The two ways in which the codec fails."""


class Unsendable(TypeError):
    """A batch holds a value that the wire cannot carry."""


class Malformed(ValueError):
    """Received bytes are truncated, damaged or inconsistent."""
