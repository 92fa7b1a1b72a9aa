"""Types and utilities that the whole server uses. This package imports no other part of the server."""
