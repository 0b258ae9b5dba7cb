# The paper's protocol, reduced to fit a CPU: a small network and fewer epochs.
extends: paper
subset:
  images: 50000  # all of CIFAR-10, and a larger set takes no longer
pretrain:
  backbone: wrn-10-1
  epochs: 12
  batch_size: 64  # four times the steps, at no more cost
probes:
  epochs: 4
  conv_width: 64  # the width of the backbone's last block, as in the paper
  conv_units: 1  # and the depth of one of its blocks
transfer:
  epochs: 4
