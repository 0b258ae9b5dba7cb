# Options of `warplab ablate`. What it varies is under `ablate` in the project's params.yaml.
options:
  workers: 1
