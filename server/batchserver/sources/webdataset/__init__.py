"""The source of tar shards in the WebDataset layout."""
