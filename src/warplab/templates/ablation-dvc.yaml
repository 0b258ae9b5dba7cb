# Variants of the project's settings, each over several seeds:
#   dvc repro pipelines/ablation/dvc.yaml
#
# `warplab stage version` lists a stage's files in a .dvc file. They are not `outs`, because
# `dvc pull` fails on outputs that were never produced.
#
# `warplab init --upgrade` replaces this file, and keeps a backup.
stages:
  ablate:
    wdir: ../..
    cmd:
    - warplab ablate ${options} --data data/prepared --out runs/ablation
    - warplab stage version --result ablation/ablate
    deps:
    - runs/.inputs/checked
    - runs/.inputs/ablate.json
    - data/prepared/dataset.json
    params:
    - ablate
    - subset
    - pretrain
    - methods
    - evaluate
    - probes
    - transfer
    outs:
    - runs/.inputs/ablation-ablate.json: {persist: true, cache: false}
  report:
    wdir: ../..
    cmd: warplab report runs/ablation --out reports/ablation.html
    deps:
    - runs/.inputs/checked
    - runs/.inputs/report.json
    - runs/.inputs/ablation-ablate.json
    outs:
    - reports/ablation.html: {persist: true, cache: false}
