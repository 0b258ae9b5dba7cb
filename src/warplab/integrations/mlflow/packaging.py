"""Package a run's network, weights and image decoder as an MLflow model, without training data."""

import base64
import io
import json
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow.pyfunc
import numpy as np
import torch
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec
from PIL import Image
from safetensors.torch import load_file

from warplab.core.environment import hash_source_code
from warplab.core.hashing import hash_json
from warplab.core.runs import WEIGHTS
from warplab.evaluation.cache import Arrays, get_cached_arrays, hash_tensors
from warplab.integrations.mlflow.defaults import use_mlflow_defaults
from warplab.integrations.mlflow.serving import EXTERNAL_KEYS_FILE, NETWORK_PATH
from warplab.integrations.mlflow.version_files import RUN_PATH
from warplab.models.encoder import Encoder
from warplab.models.export import build_export_model, serialize_pt2

REQUIREMENTS = (
    "mlflow",
    "torch",
    "safetensors",
    "numpy",
    "pandas",
    "pillow",
    "tifffile",
    "imagecodecs",
    "pydicom",
)
# Module name -> package name. Each is required only if it is installed here.
OPTIONAL_REQUIREMENTS = {"pillow_heif": "pillow-heif", "gdcm": "python-gdcm"}
PACKAGE_ROOT = Path(__file__).parents[2]
SERVED_SOURCE_PATTERNS = ("data/decode/*.py", "integrations/mlflow/serving.py")


@use_mlflow_defaults()
def build_pyfunc_model(run_directory: Path, encoder: Encoder, model_directory: Path) -> None:
    """Write the pyfunc model of `encoder`, loaded from `run_directory`, to `model_directory`."""
    size, channels = encoder.spec.preprocessing.size, encoder.spec.preprocessing.channels
    metadata = json.loads(encoder.build_metadata()["warplab"])
    metadata["input"] = f"uint8 N x {size} x {size} x {channels}, or image files"
    model = Model()
    with TemporaryDirectory() as temporary_directory:
        package = _copy_serving_package(Path(temporary_directory))
        mlflow.pyfunc.save_model(
            str(model_directory),
            loader_module=f"{package.name}.integrations.mlflow.serving",
            code_paths=[str(package)],
            mlflow_model=model,
            signature=_build_signature(encoder),
            input_example=[_create_input_example()],
            pip_requirements=_list_requirements(),
            metadata=metadata,
        )
    # MLflow's `data_path` would put these files elsewhere than registered versions have them.
    (model_directory / RUN_PATH).mkdir(parents=True)
    shutil.copyfile(run_directory / WEIGHTS, model_directory / RUN_PATH / WEIGHTS)
    (model_directory / NETWORK_PATH).write_bytes(_serialize_network(run_directory, encoder))
    files = [path for path in model_directory.rglob("*") if path.is_file()]
    model.model_size_bytes = sum(file.stat().st_size for file in files)
    model.save(model_directory / "MLmodel")


def _serialize_network(run_directory: Path, encoder: Encoder) -> bytes:
    """Return a pt2 program that omits the tensors that the run's weights file holds.

    The program is cached, so a new linear head on the same backbone needs no new trace.
    """
    stored_state = load_file(run_directory / WEIGHTS)
    state = build_export_model(encoder).encoder.state_dict()
    external_weights = {
        key: stored_state[key]
        for key, value in state.items()
        if key in stored_state and torch.equal(value, stored_state[key])
    }
    metadata = {EXTERNAL_KEYS_FILE: json.dumps([*external_weights])}
    internal_hash = hash_tensors(state[key] for key in state if key not in external_weights)
    versions = [hash_source_code(), torch.__version__, version("timm"), version("torchvision")]

    def trace_network() -> Arrays:
        return {"pt2": np.frombuffer(serialize_pt2(encoder, metadata, external_weights), np.uint8)}

    key = hash_json([encoder.spec.to_dict(), metadata, internal_hash, versions])
    return get_cached_arrays(key, trace_network)["pt2"].tobytes()


def _copy_serving_package(parent_directory: Path) -> Path:
    """Copy the modules that a model runs into a package that is named after their content.

    MLflow puts the package on `sys.path`. With that name it cannot collide with an installed
    warplab, or with a model from another release that is loaded in the same process.
    """
    sources = {
        path.relative_to(PACKAGE_ROOT).as_posix(): path.read_text("utf-8")
        for pattern in SERVED_SOURCE_PATTERNS
        for path in sorted(PACKAGE_ROOT.glob(pattern))
    }
    package = parent_directory / f"warplab_serving_{hash_json(sources)}"
    for name, source in sources.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(source, "utf-8")
    return package


def _build_signature(encoder: Encoder) -> ModelSignature:
    """Return a signature without inputs, as an input schema accepts arrays or files, never both."""
    output_size = len(encoder.spec.classes or ()) or encoder.count_features(encoder.spec.layer)
    outputs = Schema([TensorSpec(np.dtype("f4"), (-1, output_size))])
    params = ParamSchema([ParamSpec("names", "boolean", False)] if encoder.spec.classes else [])
    return ModelSignature(outputs=outputs, params=params)


def _create_input_example() -> str:
    Image.new("L", (8, 8)).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def _list_requirements() -> list[str]:
    optional = [package for module, package in OPTIONAL_REQUIREMENTS.items() if find_spec(module)]
    return [f"{name}=={version(name).partition('+')[0]}" for name in (*REQUIREMENTS, *optional)]
