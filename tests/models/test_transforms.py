import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from warplab.models.transforms import color, geometry

IMAGE = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
BILINEAR = InterpolationMode.BILINEAR


def apply_affine(
    image, degrees=0.0, shift=(0.0, 0.0), scale=1.0, aspect=0.0, shear=0.0, mirror=1.0
):
    values = (torch.tensor([value]) for value in (degrees, shift, scale, aspect, shear, mirror))
    return geometry.resample_images(image, geometry.build_affine_matrix(*values))


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(
    st.floats(-180, 180),
    st.tuples(st.floats(-10, 10), st.floats(-10, 10)),
    st.floats(0.5, 1.5),
    st.floats(-40, 40),
)
def test_affine_warp_matches_torchvision(degrees, shift, scale, shear):
    expected = TF.affine(IMAGE, degrees, list(shift), scale, [shear, 0.0], BILINEAR)
    torch.testing.assert_close(
        apply_affine(IMAGE, degrees, shift, scale, shear=shear), expected, atol=1e-3, rtol=0
    )


def test_positive_shift_moves_right_and_down_and_scales_with_image_size():
    impulse = torch.zeros(1, 1, 64, 64)
    impulse[0, 0, 20, 30] = 1
    assert (apply_affine(impulse, shift=(3.0, 5.0))[0, 0] > 0.99).nonzero().tolist() == [[30, 36]]


def test_mirror_flips_horizontally():
    torch.testing.assert_close(apply_affine(IMAGE, mirror=-1.0), IMAGE.flip(3))


def test_aspect_change_preserves_area():
    square = torch.zeros(1, 1, 32, 32)
    square[..., 12:20, 12:20] = 1
    wide = apply_affine(square, aspect=float(torch.tensor(4.0).log()))[0, 0] > 0.5
    assert (int(wide.any(0).sum()), int(wide.any(1).sum())) == (16, 4)


def test_shift_and_flip_equals_pad_and_crop():
    torch.manual_seed(0)
    padded = TF.pad(IMAGE[0], [4])
    crops = torch.stack([padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)])
    views = geometry.apply_shift_and_flip(IMAGE.expand(40, -1, -1, -1), 4, flip=True)
    candidates = torch.cat([crops, crops.flip(3)]).flatten(1)
    distances, crop_indices = torch.cdist(views.flatten(1), candidates, p=float("inf")).min(1)
    assert distances.max() < 1e-4
    assert (
        (crop_indices < 81).any() and (crop_indices >= 81).any() and len(crop_indices.unique()) > 25
    )


def test_crops_are_in_bounds_and_unmirrored_without_flip():
    torch.manual_seed(0)
    crops = geometry.sample_crop_matrix(torch.empty(500), 0.2, 1.0, flip=False)
    half_sides = crops.diagonal(dim1=1, dim2=2)
    assert (half_sides + crops[:, :, 2].abs()).max() <= 1 + 1e-6
    assert half_sides.min() > 0
    assert 0.199 < half_sides.prod(1).min() < 0.22


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
@pytest.mark.parametrize("channels", [1, 3])
def test_color_adjustment_matches_torchvision(name, channels):
    factors = {"brightness": 1.0, "contrast": 1.0, "saturation": 1.0, "hue": 0.0} | {name: 1.3}
    image = IMAGE[:, :channels]
    actual = color.adjust_color(image, *(torch.tensor([value]) for value in factors.values()))
    torch.testing.assert_close(actual, getattr(TF, f"adjust_{name}")(image, 1.3), atol=1e-3, rtol=0)


def test_hue_shift_of_one_third_maps_red_to_green_and_preserves_luma():
    red, one = torch.tensor([0.6, 0.4, 0.4]).view(1, 3, 1, 1), torch.ones(1)
    green, luma = (
        color.adjust_color(red, one, one, one, one / 3).flatten(),
        torch.tensor(color.LUMA),
    )
    torch.testing.assert_close(green - green[0], torch.tensor([0, 0.2, 0]))
    torch.testing.assert_close(green @ luma, red.flatten() @ luma)
