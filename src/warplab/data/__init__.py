"""Convert image sources to memory-mapped uint8 arrays, and read those in batches."""
