# A ResNet-18 in a quarter of an hour on one GPU.
pretrain:
  method: warp
  backbone: resnet18
  minutes: 14
  batch_size: 256
  lr: 0.004
