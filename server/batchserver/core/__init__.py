"""What every other part of the server builds on. It imports nothing else of the server."""
