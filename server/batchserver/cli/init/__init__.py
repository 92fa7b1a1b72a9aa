"""`batchserver init`: inspects a dataset, and writes a config that serves it.

It fills in a `Draft` in two stages, and then `writing` formats that as YAML:

1. `layouts` and `folders` recognise how the data is stored, and write the source's keys.
2. `choosing` picks a pipeline for the fields that the source has, with help from `captions`, `videos`,
   `presets` and, for `--model`, `preprocessing`.

Files are listed, paired and read with the sources' own code (see `sampling`), so `init` sees the same records
as a server will. Every guess is added to the draft's `notes`, which the user sees.
"""

from batchserver.cli.init.command import add_arguments, run

__all__ = ["add_arguments", "run"]
