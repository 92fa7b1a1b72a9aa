"""The bytes of array files, as NumPy and torch write them."""

import io

import numpy as np
import torch


def _written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def npy(array):
    return _written(lambda file: np.save(file, array))


def npz(**arrays):
    return _written(lambda file: np.savez_compressed(file, **arrays))


def saved(value, **options):
    return _written(lambda file: torch.save(value, file, **options))
