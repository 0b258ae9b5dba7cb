"""The public functions, grouped by subject. They connect the lower layers of the package."""
