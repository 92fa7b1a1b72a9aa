"""From received bytes to the tensors that the trainer gets."""
