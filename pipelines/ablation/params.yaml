# Options of `warplab ablate`. Its grid is under `ablate` in the project's params.yaml.
options:
  workers: 1
