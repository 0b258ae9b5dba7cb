# Feature Decoupling with the views and layers that beat RotNet, in a run that a CPU can afford.
subset:
  images: 10000
pretrain:
  method: decoupling
  backbone: wrn-10-1
  epochs: 12  # with fewer images, raise it in proportion
methods:
  decoupling:
    hidden: 512  # as in the paper; the settings below differ from it
    min_area: 0.3
    colour: 0.5
    grey: 0.2
    tau: 0.3
    lambda_n: 0.5
    bank_warmup: 1
