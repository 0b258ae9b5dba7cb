"""Measure a model's size and inference latency."""

import time

from warplab.core.run_details import InferenceCost
from warplab.models.encoder import Encoder
from warplab.models.export import Inference
from warplab.models.inference import run_inference

MIN_SECONDS = 0.1  # of timed runs, excluding the first
MIN_RUN_COUNT = 2

_costs: dict[str, InferenceCost] = {}  # a pipeline reports the same baseline in several runs


def measure_inference_cost(encoder: Encoder) -> InferenceCost:
    """Return the float32 inference model's size in bytes and its minimum latency for one image."""
    if (key := repr((encoder.spec, encoder.device))) not in _costs:
        _costs[key] = _time_inference(encoder)
    return _costs[key]


def _time_inference(encoder: Encoder) -> InferenceCost:
    model = Inference(encoder, bool(encoder.spec.classes))
    image = encoder.create_blank_images(1)
    durations: list[float] = []
    while len(durations) < MIN_RUN_COUNT or sum(durations[1:]) < MIN_SECONDS:
        start_time = time.perf_counter()
        (output,) = run_inference(model, image, batch_size=1, device=encoder.device)
        output.cpu()  # waits for the device
        durations.append(time.perf_counter() - start_time)
    byte_count = sum(weight.nbytes for weight in model.parameters())
    return InferenceCost(size_bytes=byte_count, latency_ms=round(1000 * min(durations), 3))
