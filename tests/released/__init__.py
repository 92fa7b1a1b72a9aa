"""Pins of what releases gave. README.md says what is pinned, and how to add to it."""
