"""`batchserver init`: inspects a dataset, and writes a config that serves it.

It fills in a `Draft` in three stages, and then `writing` formats that as YAML:

1. `layouts` recognises how the data is stored, and has `shards`, `tables` or `folders` write the source's
keys.
   For loose files, `endings` finds pairs, `frames` finds videos, and `metadata` finds a table to join.
2. `choosing` picks a pipeline for the fields that the source has, with help from `captions`, `videos`,
   `arrays`, `presets` and, for `--model`, `preprocessing`.
3. `unused` names the files and columns that this config does not read.

Files are listed, paired and read with the sources' own code (see `sampling`), so `init` sees the same records
as a server will. Every guess is added to the draft's `notes`, which the user sees.
"""

from batchserver.cli.init.command import add_arguments, run

__all__ = ["add_arguments", "run"]
