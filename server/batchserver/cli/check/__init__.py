"""`batchserver check`: validates a config and reports on its data.

`command` opens each dataset and builds its first batch. With `--all`, it also runs the job in `survey` over
every record, and passes the records' digests to `duplicates`. `report` collects and formats the results.
"""

from batchserver.cli.check.command import add_arguments, run

__all__ = ["add_arguments", "run"]
