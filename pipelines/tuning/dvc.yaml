# Tune pretrain.method, train the winner at full length, score it and register it:
#   dvc repro pipelines/tuning/dvc.yaml
# A cached output that was never made fails every `dvc pull` in the project. So remove
# `cache: false` only when you use this pipeline, and want DVC to version its results.
stages:
  tune:
    wdir: ../..
    cmd: warplab tune --data data/prepared --out runs/tuning/study ${options}
    deps: [data/prepared, runs/inputs/tune.json]
    outs:
      # The study continues. For other data or settings, move this folder away to start a new one.
      - runs/tuning/study: {cache: false, persist: true}

  pretrain:
    wdir: ../..
    cmd: >-
      warplab pretrain --data data/prepared --out runs/tuning/pretrain
      --params runs/tuning/study/best.yaml
    deps: [data/prepared, runs/inputs/pretrain.json, runs/tuning/study/best.yaml]
    outs:
      - runs/tuning/pretrain: {cache: false}

  evaluate:
    wdir: ../..
    cmd: warplab evaluate runs/tuning/pretrain --data data/prepared --out runs/tuning/evaluate
    deps: [data/prepared, runs/inputs/evaluate.json, runs/tuning/pretrain]
    outs:
      - runs/tuning/evaluate: {cache: false}

  register:
    wdir: ../..
    cmd: >-
      warplab register runs/tuning/pretrain --data data/prepared
      --out reports/tuning-registry.json
    deps: [data/prepared, runs/inputs/register.json, runs/tuning/evaluate, runs/tuning/pretrain]
    outs:
      - reports/tuning-registry.json: {cache: false}  # always, so that a clone fills its registry

  report:
    wdir: ../..
    cmd: warplab report runs/tuning --out reports/tuning.html
    deps: [runs/inputs/report.json, runs/tuning/evaluate, runs/tuning/pretrain, runs/tuning/study]
    outs:
      - reports/tuning.html: {cache: false}
