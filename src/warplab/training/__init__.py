"""The training loop and its components, independent of any training method."""
