"""Crops, flips, erasing and mixing of many images [n, C, H, W] at once. `draws.py` makes their arguments."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pad_crop(pixels: Tensor, top: Tensor, left: Tensor) -> Tensor:
    """Pad each side with an eighth of black, and cut each image out again at its own corner."""
    count, channels, height, width = pixels.shape
    padded = F.pad(pixels, (width // 8, width // 8, height // 8, height // 8)).contiguous()
    per_image, per_channel, per_row, _ = padded.stride()
    starts = torch.arange(0, count * per_image, per_image, device=pixels.device).add_(top, alpha=per_row).add_(left)
    last = (count - 1) * per_image + (padded.shape[2] - height) * per_row + per_row - width
    # A view with a window at every byte: one index picks a crop, several times faster than rows and columns do.
    return padded.as_strided((last + 1, channels, height, width), (1, per_channel, per_row, 1))[starts]


def resized_crop(pixels: Tensor, theta: Tensor) -> Tensor:
    return warp(pixels.float(), theta, "border").round_().byte()


def warp(images: Tensor, theta: Tensor, padding: str) -> Tensor:
    """Sample at `theta` [n, 2, 3] times each output position, in coordinates that run from -1 to 1."""
    y, x = (torch.linspace(1 / side - 1, 1 - 1 / side, side, device=images.device) for side in images.shape[2:])
    per_x, per_y, offset = theta[..., None, None].unbind(2)  # each [n, 2, 1, 1]
    # A sum in place of `affine_grid`'s matrix product, which TF32 and autocast would round by a part of a pixel.
    grid = per_x * x + (per_y * y[:, None] + offset)
    return F.grid_sample(images, grid.permute(0, 2, 3, 1), padding_mode=padding, align_corners=False)


def flip(pixels: Tensor, rows: Tensor) -> Tensor:
    return pixels.index_copy(0, rows, pixels.index_select(0, rows).flip(3))


def normalised(pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)


def erase_(images: Tensor, noise: Tensor, rows: Tensor, boxes: Tensor, offsets: Tensor) -> Tensor:
    """In each of these rows, fill a box with the stretch of the strip `noise` that starts at its offset.

    In place: at 224 px, a copy of the images would cost a CPU more than the erasing does.
    """
    chosen = images.index_select(0, rows)
    stretches = noise.unfold(0, images.shape[1:].numel(), 1)[offsets].view(chosen.shape)
    return images.index_copy_(0, rows, chosen.lerp_(stretches, _inside(boxes, *images.shape[2:])))


def mix(
    images: Tensor, labels: Tensor, classes: int, partners: Tensor, boxes: Tensor, blends: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """Batches [steps, b, C, H, W] and their class probabilities [steps, b, classes], after Mixup or CutMix.

    In each step, an image takes all of its partner's pixels within the box, and `blends` of them outside it.
    That makes `shares` of the image.
    """
    own = 1 - _inside(boxes, *images.shape[3:]).add_(blends.view(-1, 1, 1, 1))
    targets = images.new_zeros(*labels.shape, classes).scatter_(2, labels[..., None], 1)
    return (
        images.index_select(1, partners).lerp_(images, own[:, None]),
        targets.lerp_(targets.index_select(1, partners), shares.view(-1, 1, 1)),
    )


def _inside(boxes: Tensor, height: int, width: int) -> Tensor:
    """Masks [n, 1, H, W] of zeros and ones, from boxes [n, 4]."""
    places = torch.arange(max(height, width), dtype=boxes.dtype, device=boxes.device)
    low, high = boxes.view(-1, 2, 2, 1).unbind(1)
    columns, rows = ((low <= places) & (places < high)).float().unbind(1)
    return rows[:, None, :height, None] * columns[:, None, None, :width]
