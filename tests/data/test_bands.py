"""Band selection, intensity ranges, aspect ratios and DICOM patient groups in `prepare`."""

import hashlib

import numpy as np
import pytest
from image_factories import create_scene, encode_dicom, encode_npy, encode_tiff, write_files

from warplab.core.errors import WarplabError
from warplab.data.decode import Preprocessing, decode_image
from warplab.data.prepare import build, intensity

MULTIBAND_OPTIONS = {"photometric": "minisblack", "planarconfig": "contig"}


@pytest.fixture
def prepare_files(run_prepare, tmp_path_factory):
    """Return a function that prepares `files` and returns the dataset and its images, in order."""

    def prepare(files, suffix="tif", **settings):
        files_by_name = {f"{index:03}.{suffix}": file for index, file in enumerate(files)}
        data = run_prepare(
            write_files(tmp_path_factory.mktemp("source"), files_by_name), **settings
        )
        return data, data.unlabeled.get_images()

    return prepare


def test_intensity_range_is_per_band(prepare_files):
    pixels = np.stack([create_scene(seed, 13) for seed in range(6)])
    values = pixels.astype("u2") * np.arange(2, 15, dtype="u2") + 300
    for files, suffix in (
        ([encode_tiff(array, **MULTIBAND_OPTIONS) for array in values], "tif"),
        ([encode_npy(array) for array in values], "npy"),
        ([encode_npy(array.transpose(2, 0, 1)) for array in values], "npy"),
    ):
        data, images = prepare_files(files, suffix)
        assert np.array_equal(images, pixels)
        assert np.array_equal(decode_image(files[0], data.preprocessing), pixels[0])
        assert len(data.info.mean) == 13


def test_multiband_image_stack_is_read_channels_first_or_last(run_prepare, tmp_path):
    pixels = np.stack([create_scene(seed, 20, 24, 24) for seed in range(4)])
    for values in (pixels, pixels.transpose(0, 3, 1, 2)):
        np.save(tmp_path / "stack.npy", values)
        assert np.array_equal(run_prepare(tmp_path / "stack.npy").unlabeled.get_images(), pixels)


def test_rgb_shares_one_range_unless_channel_scales_differ_widely(prepare_files):
    pixels = np.stack([create_scene(seed) for seed in range(4)]).astype("u2")
    _, images = prepare_files([encode_tiff(array * np.uint16([4, 4, 2])) for array in pixels])
    assert images.max((0, 1, 2)).tolist() == [255, 255, 128]
    _, images = prepare_files([encode_tiff(array * np.uint16([40, 4, 2])) for array in pixels])
    assert np.array_equal(images, pixels)


def test_bands_setting_selects_and_orders_bands(prepare_files):
    files = [encode_tiff(create_scene(seed, 13), **MULTIBAND_OPTIONS) for seed in range(4)]
    data, images = prepare_files(files, bands=[8, 4, 3])
    assert np.array_equal(images[0], create_scene(0, 13)[..., [7, 3, 2]])
    for image in (files[0], create_scene(0, 13), images[0]):  # all bands, or already selected
        assert np.array_equal(decode_image(image, data.preprocessing), images[0])
    with pytest.raises(ValueError, match="12 bands instead of 13"):
        decode_image(create_scene(0, 12), data.preprocessing)


def test_bands_outside_the_image_are_rejected(prepare_files):
    files = [encode_tiff(create_scene(seed, 13), **MULTIBAND_OPTIONS) for seed in range(4)]
    with pytest.raises(WarplabError, match="band 14, but the images have 13"):
        prepare_files(files, bands=[14])
    with pytest.raises(WarplabError, match=r"data\.bands"):
        prepare_files(files, bands=[0, 1, 2])


def test_image_with_different_band_count_is_skipped(prepare_files):
    data, _ = prepare_files(
        [encode_tiff(create_scene(n, 5 if n else 6), **MULTIBAND_OPTIONS) for n in range(6)]
    )
    assert [entry.path for entry in data.info.skipped] == ["000.tif"]


def test_fourth_band_is_kept_if_it_contains_data(prepare_files):
    rgba_options = {"photometric": "rgb", "extrasamples": ["unassalpha"]}
    four_band_images = np.stack([create_scene(seed, 4) for seed in range(6)])
    assert np.array_equal(
        prepare_files([encode_tiff(array, **rgba_options) for array in four_band_images])[1],
        four_band_images,
    )
    assert np.array_equal(prepare_files([encode_npy(four_band_images)], "npy")[1], four_band_images)
    four_band_images[..., 3] = 255
    assert np.array_equal(
        prepare_files([encode_tiff(array, **rgba_options) for array in four_band_images])[1],
        four_band_images[..., :3],
    )


def test_fourth_band_that_resembles_alpha_in_few_images_is_not_composited(prepare_files):
    pixels = np.stack([create_scene(seed, 4) for seed in range(6)])
    pixels[0, ..., 3] = 255 * (pixels[0, ..., 3] > 99)
    pixels[1, :6, :, 3] = 255  # saturated by clouds
    data, images = prepare_files(map(encode_tiff, pixels), channels=3)
    assert np.array_equal(images, pixels[..., :3])
    assert np.array_equal(decode_image(pixels[0], data.preprocessing), images[0])


@pytest.fixture
def masked_pixels():
    """Return six images whose fourth band is 0 or 255."""
    pixels = np.stack([create_scene(seed, 4) for seed in range(6)])
    pixels[..., 3] = 255 * (pixels[..., 3] > 99)
    return pixels


def test_binary_fourth_band_of_tiffs_is_alpha(prepare_files, masked_pixels):
    _, images = prepare_files(map(encode_tiff, masked_pixels))
    assert np.array_equal(images, np.where(masked_pixels[..., 3:], masked_pixels[..., :3], 255))


def test_bands_setting_disables_alpha_compositing(prepare_files, masked_pixels):
    _, images = prepare_files(map(encode_tiff, masked_pixels), bands=[1, 2, 3])
    assert np.array_equal(images, masked_pixels[..., :3])


def test_binary_fourth_band_of_arrays_is_data(prepare_files, masked_pixels):
    assert np.array_equal(prepare_files([encode_npy(masked_pixels)], "npy")[1], masked_pixels)


def test_all_zero_fourth_band_is_dropped(prepare_files, masked_pixels):
    masked_pixels[..., 3] = 0
    assert np.array_equal(prepare_files(map(encode_tiff, masked_pixels))[1], masked_pixels[..., :3])


def test_fraction_of_constant_images_is_reported(prepare_files, capsys):
    prepare_files([encode_tiff(create_scene(n, 1) / (255 if n < 3 else 1)) for n in range(12)])
    assert "About 25% of the images are a constant colour" in capsys.readouterr().err


def generate_nodata_tiffs(fill_value, declare_nodata=True, dtype="f4"):
    for seed in range(20):
        values = (create_scene(seed, 1)[..., 0] * 4.0).astype(dtype)
        values[:4, :4] = fill_value if seed < 3 else 0
        tags = [(42113, "s", 0, f"{fill_value:g}", True)] if declare_nodata else []  # GDAL_NODATA
        yield encode_tiff(values, extratags=tags)


@pytest.mark.parametrize(
    ("fill_value", "dtype"), [(-9999, "f4"), (-3.4028235e38, "f4"), (65535, "u2")]
)
def test_nodata_value_is_excluded_from_intensity_range(prepare_files, fill_value, dtype):
    data, images = prepare_files(generate_nodata_tiffs(fill_value, dtype=dtype))
    assert data.preprocessing.intensity == (0, 1020)
    assert np.array_equal(
        images, prepare_files(generate_nodata_tiffs(np.nan, declare_nodata=False))[1]
    )


def test_images_made_constant_by_undeclared_nodata_are_rejected(prepare_files):
    with pytest.raises(WarplabError, match=r"85% .* constant colour.*no-data.*data\.range"):
        prepare_files(generate_nodata_tiffs(-1e6, declare_nodata=False))


def test_explicit_range_excludes_undeclared_nodata(prepare_files):
    with_explicit_range = prepare_files(
        generate_nodata_tiffs(-1e6, declare_nodata=False), range=[0, 1020]
    )[1]
    assert np.array_equal(with_explicit_range, prepare_files(generate_nodata_tiffs(-1e6))[1])


def test_images_made_constant_by_band_selection_are_rejected(prepare_files):
    with pytest.raises(WarplabError, match=r"constant colour.*data\.bands"):
        prepare_files(
            [encode_tiff(create_scene(seed) * np.uint8([0, 1, 1])) for seed in range(12)], bands=[1]
        )


def test_faint_blank_and_distinct_constant_images_are_accepted(prepare_files):
    assert (
        prepare_files([encode_tiff(create_scene(seed, 1) // 100) for seed in range(12)])[1].max()
        == 2
    )
    mostly_blank_files = [
        encode_tiff(create_scene(n, 1) * np.uint16(9 * (n < 4))) for n in range(16)
    ]
    assert len(prepare_files(mostly_blank_files)[1]) == 16
    assert (
        len(prepare_files([encode_tiff(np.full((16, 16), 20 * n, "u1")) for n in range(12)])[1])
        == 12
    )


@pytest.mark.parametrize(("gain", "pass_count"), [(4.1, 1), (8, 2)])
def test_large_source_is_decoded_again_only_if_sampled_range_is_inaccurate(
    prepare_files, monkeypatch, gain, pass_count
):
    calls, decode_source = [], build.decode_source
    monkeypatch.setattr(build, "decode_source", lambda *a: calls.append(a) or decode_source(*a))
    monkeypatch.setattr(intensity, "MAX_REDECODE_VALUES", 0)
    gains = [gain if n % 20 == 1 else 4 for n in range(400)]  # only even indices are sampled
    data, _ = prepare_files(
        [encode_tiff((create_scene(n, 1) * float(g)).astype("u2")) for n, g in enumerate(gains)]
    )
    assert (len(calls), data.preprocessing.intensity) == (pass_count, (0, 1020 * pass_count))


def test_elongated_image_is_not_cropped_by_default(prepare_files):
    strip = create_scene(0, 1, 32, 200)[..., 0] // 4
    strip[:, :10] = 255
    data, (image,) = prepare_files([encode_tiff(strip)])
    assert image.shape == (200, 200, 1) and (image[:, :9] == 255).all()
    assert np.array_equal(decode_image(strip, data.preprocessing), image)


def test_fit_setting_crops_or_pads_elongated_image(prepare_files):
    strip = create_scene(0, 1, 32, 200)[..., 0] // 4
    strip[:, :10] = 255
    assert prepare_files([encode_tiff(strip)], fit="crop")[1].max() < 70
    (padded,) = prepare_files([encode_tiff(strip)], fit="pad")[1]
    assert np.array_equal(padded[84:116, :, 0], strip) and padded.sum() == strip.sum()


def test_stored_auto_and_missing_fit_use_center_crop():
    photo, strip = create_scene(0, 3, 32, 48), create_scene(0, 3, 16, 64)
    legacy_preprocessing = Preprocessing(size=16, channels=3, intensity=None)
    assert np.array_equal(
        decode_image(photo, Preprocessing(16, 3, fit="auto")),
        decode_image(photo, legacy_preprocessing),
    )
    assert np.array_equal(decode_image(strip, legacy_preprocessing), strip[:, 24:40])


def write_scans(directory, get_patient_id=lambda n: f"MRN{n // 4:05}"):
    def encode_scan(n):
        return encode_dicom(
            create_scene(n, 1)[..., 0].astype("u2") * 9,
            PatientID=get_patient_id(n),
            PatientName="Doe^J",
        )

    return write_files(
        directory / "scans", {f"{'ab'[n % 2]}/{n}": encode_scan(n) for n in range(80)}
    )


def test_dicom_patient_stays_in_one_split(run_prepare, tmp_path):
    fractions = {"val_fraction": 0.2, "test_fraction": 0.2}
    data = run_prepare(write_scans(tmp_path), **fractions)
    splits = (data.train, data.val, data.test)
    patients = [{int(path[2:]) // 4 for path in split.get_paths()} for split in splits]
    assert all(patients) and sum(map(len, patients)) == 20


def test_dicom_patient_id_is_not_stored_or_logged(run_prepare, tmp_path, capsys):
    fractions = {"val_fraction": 0.2, "test_fraction": 0.2}
    data = run_prepare(write_scans(tmp_path), **fractions)
    assert "MRN" not in "".join(capsys.readouterr())

    def hash_files(directory):
        files = sorted(directory.rglob("*.npy")) + sorted(directory.rglob("paths.json"))
        return [hashlib.sha256(file.read_bytes()).digest() for file in files]

    renamed = run_prepare(write_scans(tmp_path, lambda n: f"other {n // 4}"), **fractions)
    assert hash_files(renamed.folder) == hash_files(data.folder)
    assert renamed.info == data.info


def test_shared_anonymous_patient_id_is_not_a_group(run_prepare, tmp_path):
    data = run_prepare(write_scans(tmp_path, lambda _: "ANONYMOUS"), test_fraction=0.2)
    assert len(data.test) == 16
