"""Config schemas, recipes, and the merging of config layers. Imports no torch."""
