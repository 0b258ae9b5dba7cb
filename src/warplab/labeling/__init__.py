"""Active learning, label errors, duplicates and similarity search."""
