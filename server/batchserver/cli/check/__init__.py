"""`batchserver check`.

`command` opens each dataset and builds a batch. With `--all` it has `workers` run `survey` over every record,
and finds `duplicates`. `report` words the result.
"""

from batchserver.cli.check.command import add_arguments, run

__all__ = ["add_arguments", "run"]
