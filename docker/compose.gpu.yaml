# An override for compose.yaml, which gives the workers the host's NVIDIA GPUs.
services:
  trainer: &gpus
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
  tuner: *gpus
