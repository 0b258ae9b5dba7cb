"""Geometric transforms. Each is an N×2×3 matrix from output to input coordinates.

Coordinates run from -1 to 1, left to right and top to bottom, so all transforms share one
resampling function.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from warplab.models.transforms import sample_uniform

REFERENCE_SIZE = 32  # lengths in settings are pixels at this size
MAX_CROP_ASPECT = 4 / 3


def build_affine_matrix(
    degrees: Tensor, shift: Tensor, scale: Tensor, aspect: Tensor, shear: Tensor, mirror: Tensor
) -> Tensor:
    """Return matrices that mirror, stretch, shear, scale, rotate and then shift.

    `mirror` is -1 or 1; `degrees` is clockwise about the center; `shift` is N×2, in pixels at
    REFERENCE_SIZE; `aspect` is log(width / height); `shear` is in degrees.
    """
    cos, sin = torch.deg2rad(degrees).cos(), torch.deg2rad(degrees).sin()
    shear_factor = torch.deg2rad(shear).tan()
    stretch = (aspect / 2).exp()
    x_row = (
        torch.stack([cos - shear_factor * sin, sin + shear_factor * cos], 1)
        * (mirror / stretch)[:, None]
    )
    y_row = torch.stack([-sin, cos], 1) * stretch[:, None]
    linear = torch.stack([x_row, y_row], 1) / scale[:, None, None]
    offset = -(linear * shift[:, None, :]).sum(2, keepdim=True) * 2 / REFERENCE_SIZE
    return torch.cat([linear, offset], 2)


def build_crop_matrix(half_sizes: Tensor, center: Tensor, flip: bool) -> Tensor:
    """Return axis-aligned crops with N×2 `half_sizes` and `center`, randomly mirrored if `flip`."""
    if flip:
        mirror = torch.where(sample_uniform(center) < 0, -1.0, 1.0)
        half_sizes = torch.stack([half_sizes[:, 0] * mirror, half_sizes[:, 1]], 1)
    return torch.cat([torch.diag_embed(half_sizes), center[:, :, None]], 2)


def sample_crop_matrix(like: Tensor, min_area: float, max_area: float, flip: bool) -> Tensor:
    """Sample crops inside the image, with an area fraction uniform in [`min_area`, `max_area`)."""
    area = min_area + (max_area - min_area) * (sample_uniform(like) + 1) / 2
    stretch = (sample_uniform(like) * math.log(MAX_CROP_ASPECT) / 2).exp()
    half_sizes = (area.sqrt()[:, None] * torch.stack([stretch, 1 / stretch], 1)).clamp(max=1)
    return build_crop_matrix(half_sizes, sample_uniform(like, 2) * (1 - half_sizes), flip)


def resample_images(
    images: Tensor, matrix: Tensor, size: int = 0, padding: str = "zeros"
) -> Tensor:
    """Resample bilinearly by `matrix`. `size` is the output size; 0 keeps the input's."""
    image_count, channels, image_size, _ = images.shape
    grid = F.affine_grid(
        matrix, [image_count, channels, size or image_size, size or image_size], align_corners=False
    )
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def apply_shift_and_flip(
    images: Tensor, pixels: int, flip: bool, padding: str = "zeros", use_rotations: bool = False
) -> Tensor:
    """Shift randomly by whole pixels, like pad-and-crop. `use_rotations` adds 90° rotations."""
    image_size = images.shape[-1]
    max_shift = round(pixels * image_size / REFERENCE_SIZE)
    center = (
        torch.randint(-max_shift, max_shift + 1, (len(images), 2), device=images.device)
        * 2
        / image_size
    )
    matrix = build_crop_matrix(torch.ones_like(center), center, flip)
    if use_rotations:
        angle = torch.randint(4, (len(images), 1), device=images.device) * (math.pi / 2)
        (x_row, y_row), cos, sin = matrix.unbind(1), angle.cos().round(), angle.sin().round()
        matrix = torch.stack([cos * x_row - sin * y_row, sin * x_row + cos * y_row], 1)
    return resample_images(images, matrix, padding=padding)


def apply_circular_mask(images: Tensor) -> Tensor:
    """Zero the pixels outside the inscribed circle, so that the border is rotation-invariant."""
    image_size = images.shape[-1]
    coordinates = torch.arange(image_size, device=images.device) - (image_size - 1) / 2
    return images * (
        image_size / 2 - torch.hypot(coordinates[:, None], coordinates[None, :])
    ).clamp(0, 1)


def rotate_by_quarter_turns(images: Tensor) -> Tensor:
    """Return 4N images: the batch rotated by 0°, 90°, 180° and 270° counterclockwise, in order."""
    return torch.cat([images.rot90(turns, (2, 3)) for turns in range(4)])


def make_rotation_labels(rotated_images: Tensor) -> Tensor:
    """Return the label (0 to 3) of each of the 4N images from `rotate_by_quarter_turns`."""
    return torch.arange(len(rotated_images), device=rotated_images.device) // (
        len(rotated_images) // 4
    )
