"""The names and files of image-text models in open_clip's format. This module imports no torch."""

import re
from difflib import get_close_matches
from pathlib import Path

from warplab.core.atomic_io import has_content
from warplab.core.config.schema import TIMM
from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_file, hash_json
from warplab.core.huggingface import download_model_file, hash_hub_file

CONFIG_FILENAME = "open_clip_config.json"
TOKENIZER_FILENAME = "tokenizer.json"
WEIGHTS_FILENAME = "open_clip_model.safetensors"
FILENAMES = (CONFIG_FILENAME, TOKENIZER_FILENAME, WEIGHTS_FILENAME)
HUB_LICENSE = "apache-2.0"
# timm's SigLIP repositories. They are listed so that a mistyped name needs no network request.
HUB_NAMES = tuple(
    f"ViT-{family}{suffix}"
    for family, suffixes in {
        "B-16-SigLIP": ("", "-256", "-384", "-512", "-i18n-256"),
        "L-16-SigLIP": ("-256", "-384"),
        "SO400M-14-SigLIP": ("", "-384"),
        "SO400M-16-SigLIP": ("-i18n-256",),
        "B-16-SigLIP2": ("", "-256", "-384", "-512"),
        "B-32-SigLIP2": ("-256",),
        "L-16-SigLIP2": ("-256", "-384", "-512"),
        "SO400M-14-SigLIP2": ("", "-378"),
        "SO400M-16-SigLIP2": ("-256", "-384", "-512"),
        "gopt-16-SigLIP2": ("-256", "-384"),
    }.items()
    for suffix in suffixes
)


def is_open_clip_name(name: str) -> bool:
    """Return whether `name` has the form of an open_clip name, which no timm model name has."""
    return bool(re.fullmatch(r"[^.]*(-[^.]*(sig|c)lip|(sig|c)lip[^.]*-)[^.]*", name, re.IGNORECASE))


def download_image_text_model(name: str) -> Path:
    """Download the files of the repository `timm/name`, and return their directory."""
    if name not in HUB_NAMES:
        names = {known_name.lower(): known_name for known_name in HUB_NAMES}
        (closest_name,) = get_close_matches(name.lower(), names, 1, cutoff=0)
        raise WarplabError(
            f"{TIMM}{name} is not a supported image-text model (SigLIP or SigLIP 2 with a fixed "
            f"input size); did you mean {TIMM}{names[closest_name]}?"
        )
    repository, alternative = TIMM + name, f"a directory with its {', '.join(FILENAMES)}"
    directory = download_model_file(repository, CONFIG_FILENAME, repository, alternative).parent
    for filename in (TOKENIZER_FILENAME, WEIGHTS_FILENAME):
        # The directory's name is a commit hash, for which a cached file needs no request.
        download_model_file(repository, filename, repository, alternative, directory.name)
    return directory


def list_missing_files(directory: Path) -> list[str]:
    return [filename for filename in FILENAMES if not has_content(directory / filename)]


def hash_image_text_model(directory: Path) -> str:
    """Return a hash of all three files, since each of them affects the embeddings."""
    hashes = [hash_hub_file(directory / name) for name in (WEIGHTS_FILENAME, TOKENIZER_FILENAME)]
    return hash_json([*hashes, hash_file(directory / CONFIG_FILENAME)])
