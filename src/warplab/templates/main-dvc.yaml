# Pretrain, evaluate, transfer, register and report: dvc repro
#
# Every output is a single file with `persist: true`. DVC deletes a directory output entirely,
# including your own files: before its stage runs, in `dvc exp run`, and when a checkout fails.
# Commands contain no quotes or shell substitutions, so that every shell parses them alike.
#
# `warplab init --upgrade` replaces this file, and keeps a backup.
stages:
  prepare:
    cmd: warplab stage prepare
    deps:
    - runs/.inputs/checked
    - runs/.inputs/prepare.json
    - runs/.inputs/images
    params:
    - data
    outs:
    - data/prepared/.warplab.json: {persist: true}
    - data/prepared/dataset.json: {persist: true}
    - data/prepared/train/images.npy: {persist: true}
    - data/prepared/train/labels.npy: {persist: true}
    - data/prepared/train/identities.npy: {persist: true}
    - data/prepared/train/paths.json: {persist: true}
    - data/prepared/val/images.npy: {persist: true}
    - data/prepared/val/labels.npy: {persist: true}
    - data/prepared/val/identities.npy: {persist: true}
    - data/prepared/val/paths.json: {persist: true}
    - data/prepared/test/images.npy: {persist: true}
    - data/prepared/test/labels.npy: {persist: true}
    - data/prepared/test/identities.npy: {persist: true}
    - data/prepared/test/paths.json: {persist: true}
    - data/prepared/unlabeled/images.npy: {persist: true}
    - data/prepared/unlabeled/labels.npy: {persist: true}
    - data/prepared/unlabeled/identities.npy: {persist: true}
    - data/prepared/unlabeled/paths.json: {persist: true}
    - runs/.inputs/image-set.json: {persist: true}
  pretrain:
    matrix:
      method: ${compare}
    cmd: warplab stage pretrain ${item}
    deps:
    - runs/.inputs/checked
    - runs/.inputs/pretrain.json
    - runs/.inputs/image-set.json
    params:
    - seed
    - subset
    - pretrain.epochs
    - pretrain.views
    - pretrain.minutes
    - pretrain.batch_size
    - pretrain.optimizer
    - pretrain.lr
    - pretrain.weight_decay
    - pretrain.schedule
    - pretrain.precision
    - pretrain.compile
    - pretrain.backbone
    - pretrain.init
    - pretrain.foundation
    - pretrain.layer
    - pretrain.size
    - methods.${item.method}
    outs:
    - runs/pretrain/${item.method}/.warplab.json: {persist: true}
    - runs/pretrain/${item.method}/run.json: {persist: true}
    - runs/pretrain/${item.method}/metrics.json: {persist: true}
    - runs/pretrain/${item.method}/details.json: {persist: true}
    - runs/pretrain/${item.method}/history.json: {persist: true}
    - runs/pretrain/${item.method}/encoder.safetensors: {persist: true}
    - runs/pretrain/${item.method}/learnt.npz: {persist: true}
    - runs/pretrain/${item.method}/preview.png: {persist: true}
    - runs/pretrain/${item.method}/pu_weights.npy: {persist: true}
    - runs/pretrain/${item.method}/ambiguity.npz: {persist: true}
    - runs/.inputs/pretrained/${item.method}: {persist: true}
    plots:
    - reports/curves/${item.method}.json: {persist: true, x: epoch, y: loss}
  evaluate:
    matrix:
      method: ${compare}
    cmd: warplab stage evaluate ${item}
    deps:
    - runs/.inputs/checked
    - runs/.inputs/evaluate.json
    - data/prepared/dataset.json
    - runs/pretrain/${item.method}/encoder.safetensors
    - runs/pretrain/${item.method}/run.json
    params:
    - seed
    - subset
    - evaluate
    - probes
    - pretrain.foundation
    outs:
    - runs/evaluate/${item.method}/.warplab.json: {persist: true}
    - runs/evaluate/${item.method}/run.json: {persist: true}
    - runs/evaluate/${item.method}/metrics.json: {persist: true}
    - runs/evaluate/${item.method}/details.json: {persist: true}
    - runs/evaluate/${item.method}/views.npz: {persist: true}
    - runs/.inputs/evaluated/${item.method}: {persist: true}
  choose:
    desc: Records the encoder to train the classifier on, or the candidates for model selection.
    cmd: warplab stage choose
    deps:
    - runs/.inputs/checked
    - runs/.inputs/pretrained
    params:
    - compare
    - choose
    - pretrain.method
    outs:
    - runs/chosen.json: {persist: true}
  transfer:
    cmd: warplab stage transfer
    deps:
    - runs/.inputs/checked
    - runs/.inputs/transfer.json
    - data/prepared/dataset.json
    - runs/chosen.json
    params:
    - seed
    - subset
    - transfer
    - pretrain.foundation
    outs:
    - runs/transfer/.warplab.json: {persist: true}
    - runs/transfer/run.json: {persist: true}
    - runs/transfer/metrics.json: {persist: true}
    - runs/transfer/details.json: {persist: true}
    - runs/transfer/history.json: {persist: true}
    - runs/transfer/encoder.safetensors: {persist: true}
    - runs/transfer/learnt.npz: {persist: true}
    - runs/transfer/mistakes.npz: {persist: true}
    plots:
    - reports/curves/transfer.json: {persist: true, x: epoch, y: loss}
  register:
    desc: Runs after all training, so that an unreachable registry does not block it.
    cmd: warplab stage register
    deps:
    - runs/.inputs/checked
    - runs/.inputs/register.json
    - data/prepared/dataset.json
    - runs/.inputs/pretrained
    - runs/.inputs/evaluated
    - runs/transfer/run.json
    params:
    - compare
    outs:
    # Not cached, so that this stage runs again in a clone and fills its registry.
    - reports/registry.json: {persist: true, cache: false}
  report:
    cmd: warplab stage report
    deps:
    - runs/.inputs/checked
    - runs/.inputs/report.json
    - reports/registry.json
    - runs/.inputs/pretrained
    - runs/.inputs/evaluated
    - runs/transfer/run.json
    params:
    - compare
    outs:
    - reports/report.html: {persist: true}
    - reports/summary.txt: {persist: true}
    metrics:
    - reports/metrics.json: {persist: true}
