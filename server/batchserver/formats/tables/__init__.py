"""Tables and lists: CSV, JSON, Arrow data and lists of paths or classes."""
