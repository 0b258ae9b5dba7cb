# Options of `warplab tune`. Its trials and space are under `tune` in the project's params.yaml.
options:
  workers: 1
