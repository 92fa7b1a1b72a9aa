"""The code that the server and the client share.

batch_pb2, rpc, tokens        the messages of batch.proto, their metadata and limits, and the token
encoding, decoding, framing   a batch as a header and buffers, and those as a stream of chunks
tree, values, dtypes          the containers, special values and element types that a batch may hold
buffers, segments             reusable and shared memory for batches
processes, startup            child processes that end with their parent, and that start quickly
data_warnings, concealing     data warnings, and settings that may be secret
stream/                       the arithmetic of a run, and the saved cursor
"""
