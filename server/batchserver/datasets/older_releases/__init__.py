"""Code that exists only to use what releases 0.1.0 and 0.2.0 stored.

- `cache.py` reads their disk caches.
- `cursors.py` lists the settings with which their cursors resume at the same samples.

Neither has any effect for a user who has no such files.
"""
