"""Print the peak memory increase in MB of a nearest-neighbor search over 100,000 rows."""

import resource

import torch

from warplab.core.process_setup import configure_allocator
from warplab.evaluation.nearest_neighbors import find_nearest_neighbors

configure_allocator()
features = torch.randn(100_000, 8)
find_nearest_neighbors(features[:100], 30)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
find_nearest_neighbors(features, 30, features[:8000])
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
