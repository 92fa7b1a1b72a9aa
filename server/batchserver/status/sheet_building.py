"""A worker's side of contact sheets: it waits for memory and for its turn as any client's request does."""

import base64
import io
import logging
from typing import Any

from PIL import Image

from batchproto import batch_pb2 as pb
from batchserver.core.errors import BatchServerError
from batchserver.datasets import Dataset
from batchserver.serving.admission import Full, Ticket
from batchserver.serving.service import Service
from batchserver.status.sheets import SHEET_ENCODINGS, cells_of

logger = logging.getLogger(__name__)

BATCH_SIZE = 12


def build_sheet(service: Service, name: str, step: int) -> dict[str, Any] | None:
    """JSON-safe, and None if the worker has no room."""
    assert service.datasets
    dataset = service.datasets[name]
    ticket = Ticket("the status page", 0, bytes=service.admission.budget // 4)
    try:
        address, steps = _address(dataset, step)
        with service.admission.admit(ticket):
            fetched = dataset.fetch(address)
            with service.computing(ticket):
                built = dataset.build(fetched, lambda record: service.working_on(ticket, name, record))
                buffers = built.encode(pb.BatchRequest(encodings=SHEET_ENCODINGS))
                cells = [
                    {**vars(cell), "pictures": [[label, _data_url(image)] for label, image in cell.pictures]}
                    for cell in cells_of(built.header, buffers, dataset.config.pipeline)[: 2 * BATCH_SIZE]
                ]
    except Full:
        return None
    except BatchServerError as error:
        return {"error": str(error)}
    except Exception as error:
        logger.exception("cannot make a contact sheet of %s", name)
        return {"error": f"the server failed with {type(error).__name__}; its log has the traceback"}
    service.ledger.count("sheets", name)
    return {"step": step % steps, "steps": steps, "batch_size": address.size, "cells": cells}


def _address(dataset: Dataset, step: int) -> tuple[pb.Address, int]:
    """A step of a lone rank in epoch 0 with seed 0, and the number of whole steps there."""
    # Not through the client's `address_of`, whose import would load torch into every worker.
    description = dataset.describe(pb.DescribeRequest(batch_size=BATCH_SIZE, world_size=1))
    size = min(description.order.batch_size, description.length)
    steps = description.length // size
    address = pb.Address(offset=step % steps * size, size=size, order=description.order)
    for source in description.sources:
        if source.name and source.weight:
            address.blend.offset = address.offset
            address.blend.shares.add(source=source.name, weight=source.weight, order_key=source.name)
    return address, steps


def _data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
