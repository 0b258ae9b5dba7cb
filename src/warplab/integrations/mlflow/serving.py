"""The code of a registered model. This is its MLflow `loader_module`.

A model contains a copy of this module and of `data.decode` in a package with another name, and runs
without warplab. The imports of the decoder must therefore be relative.
"""

import base64
import binascii
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from safetensors.torch import load_file

from ...data.decode import ImageDecodeError, Preprocessing, decode_image
from ...data.decode.arrays import is_one_image

NETWORK_PATH = "artifacts/network.pt2"  # within the model's directory
WEIGHTS_PATH = "artifacts/run/encoder.safetensors"
EXTERNAL_KEYS_FILE = "external_keys"  # in the network: the tensors that it takes from the weights
PIXELS_PER_BATCH = 256 * 32 * 32


class ImageModel:
    """Accepts an N×H×W×C array, or a list of arrays, PIL images, Paths, bytes or base64 strings."""

    def __init__(self, directory: Path) -> None:
        extra_files, tensors = {EXTERNAL_KEYS_FILE: ""}, load_file(directory / WEIGHTS_PATH)
        program = torch.export.load(directory / NETWORK_PATH, extra_files=extra_files)
        # The clones do not depend on the file, which MLflow may delete after loading.
        weights = {key: tensors[key].clone() for key in json.loads(extra_files[EXTERNAL_KEYS_FILE])}
        self.network = partial(program.module(), weights)
        spec = Model.load(directory).metadata
        assert spec is not None
        self.classes = np.array(spec["classes"] or [])
        self.preprocessing = Preprocessing(**spec["preprocessing"])
        self.batch_size = max(
            8, PIXELS_PER_BATCH // max(spec["size"], self.preprocessing.size) ** 2
        )

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        """Return N×D embeddings or probabilities, or N class names with the param `names`."""
        preprocessing = self.preprocessing
        try:
            images = self._to_image_sequence(model_input)
        except ImageDecodeError as error:
            raise MlflowException.invalid_parameter_value(
                f"The input is ambiguous: {error}."
            ) from None
        image_shape = (preprocessing.size, preprocessing.size, preprocessing.channels)
        batch_size, batch_outputs = self.batch_size, []
        for start in range(0, max(len(images), 1), batch_size):
            indices = range(start, min(start + batch_size, len(images)))
            batch = np.zeros((max(len(indices), 1), *image_shape), np.uint8)
            for row, index in enumerate(indices):
                try:
                    batch[row] = decode_image(self._parse_image(images[index]), preprocessing)
                except ImageDecodeError as error:
                    message = f"Image {index} cannot be read: {error}."
                    # The only exception type whose message the server returns to the client.
                    raise MlflowException.invalid_parameter_value(message) from None
            with torch.no_grad():
                batch_outputs.append(self.network(torch.from_numpy(batch))[: len(indices)].numpy())
        outputs = np.concatenate(batch_outputs)
        if params and params.get("names"):
            return np.asarray(self.classes[outputs.argmax(1)])
        return outputs

    def _to_image_sequence(self, inputs: Any) -> Any:
        if hasattr(inputs, "to_numpy"):  # a Series or a one-column DataFrame
            return inputs.to_numpy().reshape(len(inputs))
        if isinstance(inputs, list) and inputs and isinstance(inputs[0], list):
            with suppress(ValueError):  # raised if the images differ in size
                inputs = np.array(inputs)
        if isinstance(inputs, np.ndarray) and inputs.ndim == 0:
            return [inputs.item()]
        if isinstance(inputs, np.ndarray) and inputs.ndim > 1 and inputs.dtype.kind in "buif":
            return [inputs] if is_one_image(inputs.shape, self.preprocessing) else inputs
        return inputs if isinstance(inputs, list | tuple | np.ndarray) else [inputs]

    def _parse_image(self, image: Any) -> Any:
        if isinstance(image, str):  # never a path: clients must not read the server's files
            try:
                return base64.b64decode("".join(image.split()), validate=True)
            except (binascii.Error, ValueError):
                raise ImageDecodeError("text must be base64; pass a file as a Path") from None
        if isinstance(image, list):
            image = np.array(image)
        if isinstance(image, np.ndarray) and self._has_ambiguous_scale(image):
            raise ImageDecodeError(
                "integers up to 255 may be bytes (uint8) or the model's own units; send the latter "
                "as floats, or either as a file, such as a .npy"
            )
        return image

    def _has_ambiguous_scale(self, values: np.ndarray) -> bool:
        """Return whether int64 `values` could be either uint8 pixels or raw intensities.

        JSON integers are parsed as int64, whatever their original dtype.
        """
        ranges = self.preprocessing.intensity
        if not (ranges and values.dtype == np.int64 and values.size) or 1 < np.max(ranges) <= 255:
            return False
        return bool(values.min() >= 0 and 0 < values.max() <= 255)


def _load_pyfunc(model_directory: str) -> ImageModel:
    """Load the model. MLflow calls the function with this name."""
    return ImageModel(Path(model_directory))
