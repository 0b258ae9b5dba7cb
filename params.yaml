# The most common settings, at their defaults. Do not delete any, because dvc.yaml refers to them.
# You can add any other setting; `dvc exp run -S` changes only those that are listed here.
seed: 0
compare: [regression, rotnet, decoupling, simclr, warp]  # `dvc repro` pretrains and evaluates each
choose: method  # the classifier's encoder: method (pretrain.method's) or best (by cross-validation)

data:
  source: mnist-5k  # a dataset name, or a directory, archive, CSV, Parquet or npz file
  labels: null  # CSV files of additional labels, as `suggest` writes them, or a directory of them
  class_names: null  # such as [cat, dog] or {free: no defect, crack: null}; null: from the labels
  size: auto  # stored image size in pixels, 16 to 518
  fit: auto  # crop, pad or stretch; auto discards no part of an image
  bands: null  # the channels to keep, such as [4, 3, 2]

subset:
  images: null  # maximum number of training images

pretrain:
  method: warp  # for single commands; adapt and frozen start from the foundation model
  backbone: wrn-10-1  # any wrn-D-K, nin, resnet18, resnet50, or an untrained timm/NAME
  epochs: auto  # auto: enough epochs for `views` augmented views of each image
  views: 16
  minutes: null  # a time budget for each method, instead of epochs
  batch_size: auto
  optimizer: muon  # or adamw, or sgd
  lr: auto
  weight_decay: auto
  schedule: cosine
  precision: auto
  compile: auto
  size: auto  # training resolution in pixels
  layer: auto  # the encoder's output layer
  init: null  # initial weights: a run directory, a models:/ URI, timm/NAME or a weights file
  foundation: timm/vit_small_patch14_dinov2.lvd142m  # also a baseline on your own images; or null

methods:
  regression:  # half-widths of the ranges; 0 disables a transform
    rotation: 180  # degrees
    translation: 10  # pixels, at a size of 32
    scale: 0.5
  rotnet:
    pu: false  # positive-unlabelled (PU) weights: down-weight rotation-ambiguous images
  decoupling:
    lambda_c: 1.0  # rotation classification
    lambda_r: 1.0  # rotation irrelevance
    lambda_n: 1.0  # instance discrimination
    gamma: 2.0  # exponent of the PU weights
    tau: 0.07  # temperature
  simclr:
    tau: 0.2
  warp:
    min_area: 0.2  # crop area, as a fraction of the image
    max_area: 0.7
    colour: 0.5  # colour jitter strength; lower it if colour distinguishes the classes
    lambda_t: 3.0  # loss weight for regressing the transform between two crops
  frozen: {}
  adapt:
    lambda_crops: 0.5  # fraction of positive pairs that are two crops of one image, not neighbours
    neighbours: 5
    blocks: 4  # number of final blocks to train
    colour: 0.3
  distil:
    teacher: null  # any model; null means pretrain.foundation
    colour: 0.15

evaluate:
  shots: [10]  # also evaluate few-shot, with this many labels per class
  probes: []  # mlp or conv, in addition to kNN and the linear probe

probes:  # training of the mlp and conv probes
  epochs: auto

transfer:
  mode: auto  # the better of linear and finetune; or linear, finetune, freeze or scratch
  blocks: all  # number of pretrained blocks to keep
  labels_per_class: null  # null for all
  teacher: null  # a larger model, whose classifier pseudo-labels the unlabelled images
  extra_encoder: auto  # auto adds SigLIP 2, which reads the class names, to frozen and adapt; or null
  epochs: auto

ablate:  # for pipelines/ablation
  preset: transforms  # or decoupling
  grid: {}  # instead of a preset, such as {pretrain.backbone: [nin, wrn-16-1]}
  seeds: [0, 1, 2]

tune:  # for pipelines/tuning
  trials: 30  # total number of trials; raise it to continue a study
  checks: 3  # new seeds on which the best trial must beat the current settings, at full length
  space: {}  # replaces the default search space, such as {methods.simclr.tau: {low: 0.05, high: 1}}
