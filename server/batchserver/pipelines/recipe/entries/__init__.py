"""The kinds of entry that a recipe's `batch` can hold. `ENTRY_TYPES` in the parent package lists them."""
