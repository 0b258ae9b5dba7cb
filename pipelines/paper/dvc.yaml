# The tables of the Transformation Regression paper, on the project's data.source:
#   dvc repro pipelines/paper/dvc.yaml
# A cached output that was never made fails every `dvc pull` in the project. So remove
# `cache: false` only when you use this pipeline, and want DVC to version its results.
stages:
  reproduce:
    wdir: ../..
    cmd: warplab reproduce --data data/prepared --out runs/paper ${options}
    deps: [data/prepared, runs/inputs/reproduce.json]
    outs:
      - runs/paper: {cache: false, persist: true}  # finished cells are kept

  report:
    wdir: ../..
    cmd: warplab report runs/paper --out reports/paper.html
    deps: [runs/inputs/report.json, runs/paper]
    outs:
      - reports/paper.html: {cache: false}
