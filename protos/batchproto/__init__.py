"""What the server and the client share: the messages, the batch codec and the arithmetic of a run."""
