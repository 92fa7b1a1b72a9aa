"""A supervisor and its workers, each a gRPC server on the same port. Nothing here knows of images."""
