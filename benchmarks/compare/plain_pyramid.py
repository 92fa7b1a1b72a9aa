"""The pyramid's collate step as PixelFlow's loader does it: stage by stage, on float tensors."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_2d_rotary_pos_embed
from einops import rearrange

TIMESTEPS = 1000
PATCH = 4
HEAD_DIM = 72
# For each stage, coarsest first: the image's weight at its start and end, and its first and last label.
SCHEDULE = [(0, 0.25, 0, 175), (1 / 7, 0.5, 175, 426), (1 / 3, 0.75, 426, 719), (0.6, 1, 719, 999)]
STAGES = len(SCHEDULE)


def collate(samples: Sequence[tuple[torch.Tensor, int]]) -> dict[str, Any]:
    images, labels = zip(*samples, strict=True)
    return from_images(torch.stack(images), labels)


def from_images(images: torch.Tensor, labels: Sequence[int]) -> dict[str, Any]:
    stages = torch.randperm(len(images)) % STAGES
    return pack(images, labels, stages, torch.randint(TIMESTEPS, (len(images),)), torch.randn_like)


def pack(
    images: torch.Tensor,
    labels: Sequence[int],
    stages: torch.Tensor,
    steps: torch.Tensor,
    noise_like: Callable[[torch.Tensor], torch.Tensor],
) -> dict[str, Any]:
    inputs, targets, tables, timesteps, ordered_labels, grids = [], [], [], [], [], []
    for halvings, stage in enumerate(reversed(range(STAGES))):
        start_weight, end_weight, first_label, last_label = SCHEDULE[stage]
        members = torch.nonzero(stages == stage).flatten()
        fine = images[members]
        for _ in range(halvings):
            fine = _halve(fine)
        coarse = F.interpolate(_halve(fine), scale_factor=2, mode="nearest")
        noise = noise_like(fine)
        end = end_weight * fine + (1 - end_weight) * noise
        start = start_weight * coarse + (1 - start_weight) * noise
        t = (steps[members] / TIMESTEPS).view(-1, 1, 1, 1)
        inputs.append(_tokens(t * end + (1 - t) * start))
        targets.append(_tokens(end - start))

        grid = fine.shape[-1] // PATCH
        rotary = get_2d_rotary_pos_embed(HEAD_DIM, ((0, 0), (grid, grid)), (grid, grid), output_type="pt")
        tables += [torch.stack(rotary, -1).float()] * len(members)
        grids += [grid] * len(members)
        intervals = TIMESTEPS - 1 if stage == STAGES - 1 else TIMESTEPS
        timesteps.append(first_label + (last_label - first_label) * steps[members].double() / intervals)
        ordered_labels += [int(labels[member]) for member in members]
    lengths = [grid * grid for grid in grids]
    return {
        "pixel_values": torch.cat(inputs),
        "target_values": torch.cat(targets),
        "input_ids": ordered_labels,
        "timesteps": torch.cat(timesteps).float(),
        "pos_embed": torch.cat(tables),
        "seqlen_list_q": lengths,
        "cumsum_q_len": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        "batch_latent_size": torch.tensor(grids, dtype=torch.int32),
        "cumsum_kv_len": None,
        "batch_kv_len": None,
    }


def _halve(images: torch.Tensor) -> torch.Tensor:
    return F.interpolate(images, scale_factor=0.5, mode="bilinear")


def _tokens(images: torch.Tensor) -> torch.Tensor:
    return rearrange(images, "n c (y py) (x px) -> (n y x) (c py px)", py=PATCH, px=PATCH)
