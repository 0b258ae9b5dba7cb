# The most accurate known settings for ten minutes of pretraining on a few CPU cores.
pretrain:
  method: warp
  backbone: wrn-10-2
  minutes: 10
