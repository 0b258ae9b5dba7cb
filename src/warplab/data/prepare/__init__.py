"""Dataset preparation: decode a source, merge labels, assign splits and write the arrays."""
