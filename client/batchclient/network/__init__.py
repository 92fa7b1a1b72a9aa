"""Fetching batches from a fleet of servers over gRPC.

policy/       decides what to request from which server, without doing any I/O
driver        runs the policy in a background thread
in_trainer    hands a driver's batches to a trainer in the same process; `receiver` does so from a child
settings      what a driver is started with
dispatching   performs the policy's network actions, each in a thread from `threads`
fetching      one GetBatch call
calls         one gRPC channel, and what its errors mean
discovery     turns the user's `servers` argument into addresses
credentials   the token and TLS
tls_mismatch  tells a server that wants other TLS settings from one that is down
segments      shared memory, and its reuse for the workers of a `LocalLoader`

Only `in_trainer` may import torch.
"""
