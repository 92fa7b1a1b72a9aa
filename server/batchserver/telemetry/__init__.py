"""A server's counters, state and logs. `serving` writes them and `status` shows them."""
