"""Jobs that write a run directory, grids of jobs, and the reproduction of the papers' tables."""
