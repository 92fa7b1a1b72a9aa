"""`batchserver prepare`: writes a dataset's prepared copy, which `datasets/prepared/` describes.

`command.py` hands out the tasks, runs the models and publishes the copy. `writing.py` is the workers' side.
"""

from batchserver.cli.prepare.command import add_arguments, run

__all__ = ["add_arguments", "run"]
