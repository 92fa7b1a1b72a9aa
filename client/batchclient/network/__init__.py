"""Getting batches from a fleet of servers."""
