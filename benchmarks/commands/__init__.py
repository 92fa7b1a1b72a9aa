"""How long each command, and the first batch, takes beside the plain way of doing the same."""
