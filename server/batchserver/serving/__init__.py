"""The server: one supervisor process and its workers, each of which is a gRPC server on the same port.

- `supervisor/` runs in the parent process. It builds the index, starts the workers and replaces failed ones.
- `worker/` runs in each child process, and answers the RPCs.
- `memory/` decides which requests a worker may hold at once.

Both sides use the modules at this level. They exchange only the types in `messages`, and share the file in
`crashes`. Nothing in this package depends on what a batch contains.
"""
