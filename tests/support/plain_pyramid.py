"""The pyramid batch, the slow and obvious way: torchvision, einops and diffusers, on float tensors."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_2d_rotary_pos_embed
from einops import rearrange
from torchvision.transforms.functional import normalize, to_tensor


def schedule(timesteps, stages):
    """Each timestep's time, each stage's start and end, and each stage's labels."""
    times = torch.arange(timesteps, dtype=torch.float32) / timesteps
    starts = [times[int(timesteps * (s / stages))].item() for s in range(stages)]
    ends = [*starts[1:], 1.0]
    starts = [a * (1 / (2 * (1 - a) + a)) for a in starts]
    covered = list(accumulate((b - a for a, b in zip(starts, ends, strict=True)), initial=0))
    labels = []
    for s in range(stages):
        low = int(timesteps * (covered[s] / covered[-1]))
        high = min(int(timesteps * (covered[s + 1] / covered[-1])), timesteps - 1)
        count = timesteps if s == stages - 1 else timesteps + 1
        labels.append(torch.linspace(low, high, count, dtype=torch.float64)[:timesteps])
    return times, starts, ends, labels


def tokens(image, patch):
    return rearrange(image, "c (y py) (x px) -> (y x) (c py px)", py=patch, px=patch)


def untokens(rows, patch):
    grid = round(len(rows) ** 0.5)
    return rearrange(rows, "(y x) (c py px) -> c (y py) (x px)", y=grid, py=patch, px=patch)


def fine_and_coarse(image, halvings):
    """From an 8-bit `[H, W, 3]` array or a Pillow image."""
    fine = normalize(to_tensor(image), [0.5] * 3, [0.5] * 3)[None]
    for _ in range(halvings):
        fine = F.interpolate(fine, scale_factor=0.5, mode="bilinear")
    coarse = F.interpolate(F.interpolate(fine, scale_factor=0.5, mode="bilinear"), scale_factor=2)
    return fine[0], coarse[0]


def batch(images, labels, stages, indices, noises, num_stages=4, timesteps=1000, patch=4, head_dim=72):
    """The first five arguments have an entry per sample, in batch order. A noise is `[3, side, side]`."""
    times, starts, ends, stage_labels = schedule(timesteps, num_stages)
    order = [j for stage in reversed(range(num_stages)) for j in range(len(images)) if stages[j] == stage]
    inputs, targets, tables, grids = [], [], [], []
    for j in order:
        a, b, t = starts[stages[j]], ends[stages[j]], times[indices[j]]
        fine, coarse = fine_and_coarse(images[j], num_stages - 1 - stages[j])
        end = b * fine + (1 - b) * noises[j]
        start = a * coarse + (1 - a) * noises[j]
        inputs.append(tokens(t * end + (1 - t) * start, patch))
        targets.append(tokens(end - start, patch))
        grid = fine.shape[-1] // patch
        rotary = get_2d_rotary_pos_embed(head_dim, ((0, 0), (grid, grid)), (grid, grid), output_type="pt")
        tables.append(torch.stack(rotary, -1).float())
        grids.append(grid)
    lengths = [grid * grid for grid in grids]
    return {
        "pixel_values": torch.cat(inputs),
        "target_values": torch.cat(targets),
        "input_ids": [labels[j] for j in order],
        "timesteps": torch.stack([stage_labels[stages[j]][indices[j]] for j in order]).float(),
        "pos_embed": torch.cat(tables),
        "seqlen_list_q": lengths,
        "cumsum_q_len": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        "batch_latent_size": torch.tensor(grids, dtype=torch.int32),
        "cumsum_kv_len": None,
        "batch_kv_len": None,
    }


def noise_behind(target, image, stage, num_stages=4, timesteps=1000, patch=4):
    """The noise `[3, side, side]` that gives a sample's target tokens, if it was made from `image`."""
    _, starts, ends, _ = schedule(timesteps, num_stages)
    a, b = starts[stage], ends[stage]
    fine, coarse = fine_and_coarse(image, num_stages - 1 - stage)
    return (untokens(target, patch) - b * fine + a * coarse) / (a - b)
