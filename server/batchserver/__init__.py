"""The server, and what users' own pipelines build on."""
