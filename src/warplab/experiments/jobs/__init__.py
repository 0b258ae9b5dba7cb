"""Jobs that each write one run directory. None uses MLflow, so all run on a bare GPU host."""
