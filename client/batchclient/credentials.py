"""Where the first release kept `Tls`. A checkpoint that holds one among a trainer's arguments looks here."""

from batchclient.network.credentials import Tls

__all__ = ["Tls"]
