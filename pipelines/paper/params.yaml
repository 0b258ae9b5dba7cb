# Options of `warplab reproduce`. The recipe overrides the project's params.yaml.
options:
  recipe: paper-quick  # or paper, which is full size and needs a GPU
  table: [III, IV, V, VI, VII]  # or [decoupling], with the recipe of that name
  workers: 1
