"""Lets stored checkpoints open that contain a pickled `Tls` of release 0.1.0, which defined it here.

Trainers often save their arguments in checkpoints, and pickle finds a class by its module. No code imports
this module, but it must stay.
"""

from batchclient.network.credentials import Tls

__all__ = ["Tls"]
