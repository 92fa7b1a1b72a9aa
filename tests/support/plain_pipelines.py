"""What the pipelines must produce, written the usual way with Pillow, torchvision and SciPy."""

import io
import math

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as F


def rgb(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def unit(image):
    """`[3, H, W]` in [0, 1]."""
    return F.to_tensor(image)


def signed(image):
    """`[3, H, W]` in [-1, 1]."""
    return F.normalize(F.to_tensor(image), [0.5], [0.5])


def eight_bit(tensor, low=-1):
    """The uint8 array behind floats in `[low, 1]`."""
    return np.rint((np.asarray(tensor) - low) / (1 - low) * 255).astype(np.uint8)


def resized(image, shorter):
    return F.resize(image, shorter, InterpolationMode.BICUBIC)


def centre(image, shorter, size):
    return F.center_crop(resized(image, shorter), size)


def adm(image, side):
    while min(image.size) >= 2 * side:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = side / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    return F.crop(image, (image.height - side) // 2, (image.width - side) // 2, side, side)


def fitted(image, width, height):
    scale = min(width / image.width, height / image.height)
    size = [max(64, math.ceil(int(side * scale) / 64) * 64) for side in image.size]
    return image.resize(size, Image.Resampling.LANCZOS)


def covering(image, width, height):
    scale = max(width / image.width, height / image.height)
    return image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)


def laplacian_variance(image):
    grey = (np.asarray(image).astype(np.int64) @ [9798, 19235, 3735] + 16384) // 32768
    return ndimage.laplace(grey.astype(np.float64), mode="mirror").var()


def posterior(vae_folder, image):
    """The VAE's distribution over latents for one image, and its scaling factor."""
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained(vae_folder).eval()
    with torch.no_grad():
        return vae.encode(signed(image)[None]).latent_dist, vae.config.scaling_factor


def tokens(tokenizer_folder, texts, **options):
    from transformers import AutoTokenizer

    options = {"padding": "max_length", "truncation": True, "return_tensors": "pt", **options}
    return AutoTokenizer.from_pretrained(tokenizer_folder)(texts, **options)


def clip_embedding(encoder_folder, tokenizer_folder, text):
    from transformers import CLIPTextModel

    with torch.no_grad():
        model = CLIPTextModel.from_pretrained(encoder_folder).eval()
        return model(tokens(tokenizer_folder, [text]).input_ids).last_hidden_state[0]
