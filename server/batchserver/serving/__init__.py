"""A supervisor and its workers, each a gRPC server on the same port. Nothing here knows of images.

In the parent, `supervisor` runs the `index_keeper` and a `pool` of `worker_process`es, and logs `crashes`.
In each child, `worker` runs the `service`, where a request passes `memory` and `admission` and becomes a
`job` under `watch`. The two sides exchange only `messages`.
"""
