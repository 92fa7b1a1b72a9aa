"""A worker process's side of the server.

`main` runs the gRPC server and follows the supervisor's messages. `service` answers the RPCs. Each GetBatch
becomes a `batch_job`, which tells the `watch` what it is working on.
"""
