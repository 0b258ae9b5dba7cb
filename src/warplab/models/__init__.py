"""Networks: backbones, the encoder, model references, export, and batched transforms."""
