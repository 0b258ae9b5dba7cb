"""Hugging Face Hub client settings, model downloads, and explanations of access errors."""

import os
import re
from pathlib import Path

from warplab.core.errors import WeightsUnavailableError
from warplab.core.hashing import HASH_LENGTH, hash_file

MAX_TIMEOUT = 24 * 3600  # seconds
LOGIN_HINT = "run `hf auth login` or set HF_TOKEN"


def set_up_hub() -> None:
    """Configure the Hub client. Call it before a download, and never at import."""
    from huggingface_hub import constants

    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        constants.HF_HUB_DISABLE_TELEMETRY = True
    # Users set a huge timeout to disable it, and httpcore2 overflows on one above 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT)


def download_model_file(
    repository: str, filename: str, reference: str, alternative: str, revision: str | None = None
) -> Path:
    """Return the file's path in the Hub cache, and download it first if necessary.

    Raises:
        WeightsUnavailableError: If the download fails. The message names the model as `reference`,
            and suggests giving `alternative`.
    """
    from huggingface_hub import hf_hub_download

    set_up_hub()
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # the HTTP exception types vary with the huggingface_hub release
        reason = str(error).strip().partition("\n")[0]
        reason, hint = explain_access_error(error, repository) or (reason, "")
        raise WeightsUnavailableError(
            f"Cannot download {reference} ({reason}); {hint + ', or ' if hint else ''}give "
            f"{alternative}."
        ) from None


def hash_hub_file(path: Path) -> str:
    """Return `hash_file(path)`, without reading a large (LFS) file that is in the Hub cache.

    The cache links to such a file as `blobs/SHA256`. Only that first link is followed, because the
    blob may itself link to a shared store that uses another hash function.
    """
    target = path.readlink().as_posix() if path.is_symlink() else ""
    blob_match = re.fullmatch(r"\.\./\.\./blobs/([0-9a-f]{64})", target)
    return blob_match[1][:HASH_LENGTH] if blob_match else hash_file(path)


def explain_access_error(error: Exception, repository: str) -> tuple[str, str] | None:
    """Return the cause and the fix if the Hub denied access to `repository`, and None otherwise."""
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

    # The client wraps some 403 errors in a cache-miss error, whose `__cause__` they are.
    http_error = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if not isinstance(http_error, HfHubHTTPError):
        return None
    if isinstance(http_error, GatedRepoError):
        return (
            f"the repository {repository} is gated",
            f"request access at {constants.ENDPOINT}/{repository}, then {LOGIN_HINT}",
        )
    if isinstance(http_error, RepositoryNotFoundError):
        return (
            f"the repository {repository} is private or does not exist",
            f"{LOGIN_HINT} for an account that can read it",
        )
    if (status := http_error.response.status_code) in (401, 403):
        return (
            f"HTTP {status}: the repository {repository} is private or gated, or the access token "
            "is invalid",
            f"{LOGIN_HINT} with a token that can read it",
        )
    return None
