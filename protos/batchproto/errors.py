"""How the codec and the cursor's arithmetic fail."""


class Unsendable(TypeError):
    """A batch holds a value that the wire cannot carry."""


class Malformed(ValueError):
    """Received bytes are truncated, damaged or inconsistent."""


class UnusableCursor(ValueError):
    """A saved cursor is damaged, or belongs to other data or another order."""
