# Tune pretrain.method, then train with the best settings at full length, evaluate and register:
#   dvc repro pipelines/tuning/dvc.yaml
#
# `warplab stage version` lists a stage's files in a .dvc file. They are not `outs`, because
# `dvc pull` fails on outputs that were never produced.
#
# `warplab init --upgrade` replaces this file, and keeps a backup.
stages:
  tune:
    wdir: ../..
    cmd:
    - warplab tune ${options} --data data/prepared --out runs/tuning/study
    - warplab stage version --result tuning/tune
    deps:
    - runs/.inputs/checked
    - runs/.inputs/tune.json
    - data/prepared/dataset.json
    params:
    - seed
    - subset
    - pretrain
    - methods
    - tune
    outs:
    - runs/.inputs/tuning-tune.json: {persist: true, cache: false}
  pretrain:
    wdir: ../..
    cmd:
    - warplab pretrain --params runs/tuning/study/best.yaml --data data/prepared --out runs/tuning/pretrain
    - warplab stage version --result tuning/pretrain
    deps:
    - runs/.inputs/checked
    - runs/.inputs/pretrain.json
    - data/prepared/dataset.json
    - runs/.inputs/tuning-tune.json
    outs:
    - runs/.inputs/tuning-pretrain.json: {persist: true, cache: false}
  evaluate:
    wdir: ../..
    cmd:
    - warplab evaluate runs/tuning/pretrain --data data/prepared --out runs/tuning/evaluate
    - warplab stage version --result tuning/evaluate
    deps:
    - runs/.inputs/checked
    - runs/.inputs/evaluate.json
    - data/prepared/dataset.json
    - runs/.inputs/tuning-pretrain.json
    params:
    - seed
    - subset
    - evaluate
    - probes
    - pretrain.foundation
    outs:
    - runs/.inputs/tuning-evaluate.json: {persist: true, cache: false}
  register:
    wdir: ../..
    cmd: warplab register runs/tuning/pretrain --data data/prepared --out reports/tuning-registry.json
    deps:
    - runs/.inputs/checked
    - runs/.inputs/register.json
    - data/prepared/dataset.json
    - runs/.inputs/tuning-pretrain.json
    - runs/.inputs/tuning-evaluate.json
    outs:
    - reports/tuning-registry.json: {persist: true, cache: false}
  report:
    wdir: ../..
    cmd: warplab report runs/tuning --out reports/tuning.html
    deps:
    - runs/.inputs/checked
    - runs/.inputs/report.json
    - runs/.inputs/tuning-tune.json
    - runs/.inputs/tuning-pretrain.json
    - runs/.inputs/tuning-evaluate.json
    outs:
    - reports/tuning.html: {persist: true, cache: false}
