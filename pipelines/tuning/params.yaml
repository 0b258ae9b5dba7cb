# Options of `warplab tune`. Its search space is under `tune` in the project's params.yaml.
options:
  workers: 1
