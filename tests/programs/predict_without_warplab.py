"""Usage: predict_without_warplab.py MODEL_URI IMAGES.npy OUTPUTS.npy."""

import sys

import mlflow
import numpy as np

sys.modules["warplab"] = None  # importing it now fails
model_uri, images_path, outputs_path = sys.argv[1:]
np.save(outputs_path, mlflow.pyfunc.load_model(model_uri).predict(np.load(images_path)))
