"""Turns received bytes into the tensors that the trainer gets."""
