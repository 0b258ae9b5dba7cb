"""Measure how often `prepare` matches re-saved and, wrongly, replaced images to the originals.

python benchmarks/resaved_images.py SOURCE
"""

import io
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import warplab
from warplab.data.decode import decode_image
from warplab.data.decode_worker import hash_content
from warplab.data.duplicates import IDENTITY, compute_fingerprints
from warplab.data.prepare.matching import ImageMatches

IMAGE_COUNT = 1000
EDITS = {"JPEG 90": (90, 1), "JPEG 50": (50, 1), "resized to 3/4, JPEG 90": (90, 0.75)}


def compute_identities(images):
    identities = np.zeros(len(images), IDENTITY)
    identities["content"] = [hash_content(image) for image in images]
    identities["fingerprint"] = compute_fingerprints(np.asarray(images))
    return identities


def resave_image(pixels, quality, scale, preprocessing):
    side = round(scale * len(pixels))
    image = Image.fromarray(pixels.squeeze()).resize((side, side))
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return decode_image(file.getvalue(), preprocessing)


def compute_match_rate(recorded, images, prefix=""):
    paths = [str(index) for index in range(len(recorded))]
    matches = ImageMatches(
        recorded, paths, compute_identities(images), [prefix + path for path in paths]
    )
    contents = recorded["content"].tolist()
    return np.mean(
        [content in matches.get_originals(index) for index, content in enumerate(contents)]
    )


def main():
    with TemporaryDirectory() as directory:
        dataset = warplab.prepare(sys.argv[1], Path(directory, "data"))
        originals, replacements = np.split(
            dataset.all_samples.take_by_hash(2 * IMAGE_COUNT).get_images(), 2
        )
    recorded = compute_identities(originals)
    for name, (quality, scale) in EDITS.items():
        images = [resave_image(image, quality, scale, dataset.preprocessing) for image in originals]
        same_path_rate, renamed_rate = (
            compute_match_rate(recorded, images, prefix) for prefix in ("", "new-")
        )
        print(
            f"{name}: {same_path_rate:.1%} recognized at the same path, "
            f"{renamed_rate:.1%} if renamed"
        )
    print(f"replaced: {compute_match_rate(recorded, replacements):.1%} matched to the original")


if __name__ == "__main__":
    main()
