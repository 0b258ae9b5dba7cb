# The papers' tables, on the project's data.source:
#   dvc repro pipelines/paper/dvc.yaml
#
# `warplab stage version` lists a stage's files in a .dvc file. They are not `outs`, because
# `dvc pull` fails on outputs that were never produced.
#
# `warplab init --upgrade` replaces this file, and keeps a backup.
stages:
  reproduce:
    wdir: ../..
    cmd:
    - warplab reproduce ${options} --data data/prepared --out runs/paper
    - warplab stage version --result paper/reproduce
    deps:
    - runs/.inputs/checked
    - runs/.inputs/reproduce.json
    - data/prepared/dataset.json
    params:
    - seed
    - subset
    - pretrain
    - methods.regression
    - probes
    - transfer
    - methods.rotnet
    - methods.decoupling
    - evaluate
    - ablate.seeds
    outs:
    - runs/.inputs/paper-reproduce.json: {persist: true, cache: false}
  report:
    wdir: ../..
    cmd: warplab report runs/paper --out reports/paper.html
    deps:
    - runs/.inputs/checked
    - runs/.inputs/report.json
    - runs/.inputs/paper-reproduce.json
    outs:
    - reports/paper.html: {persist: true, cache: false}
