# Transformation Regression (Guo et al., 2020) at full size. It needs a GPU.
subset:
  images: null
  merge_val: true  # the whole training set, a fixed length, and no model selection
pretrain:
  method: regression
  backbone: wrn-40-2
  epochs: 200
  batch_size: 256
  optimizer: adamw  # without weight decay, this is Adam
  lr: 0.001
  weight_decay: 0
  schedule: constant
methods:
  regression: {rotation: 180, translation: 10, scale: 0.5, edges: black, angle: linear}
probes:
  <<: &classifier
    epochs: 200
    batch_size: 128
    optimizer: sgd
    lr: 0.1
    weight_decay: 0.0005
    schedule: steps
    shift: 4
    flip: true
  mlp_width: 400
  conv_width: 128
  conv_units: 6
transfer:
  <<: *classifier
  mode: finetune
