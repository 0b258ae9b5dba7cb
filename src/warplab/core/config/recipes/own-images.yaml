# The best classifier that your images allow: `warplab init DIR --source IMAGES` writes this in.
compare: [frozen, adapt]  # `frozen` is first, as it gives a preliminary classifier
choose: best
pretrain:
  method: adapt
methods:
  adapt:  # at a low resolution, as the classifier also reads `frozen` for the fine details
    size: 112
    resolution: 0.625
