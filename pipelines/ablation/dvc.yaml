# Variants of the project's settings, each over several seeds:
#   dvc repro pipelines/ablation/dvc.yaml
# A cached output that was never made fails every `dvc pull` in the project. So remove
# `cache: false` only when you use this pipeline, and want DVC to version its results.
stages:
  ablate:
    wdir: ../..
    cmd: warplab ablate --data data/prepared --out runs/ablation ${options}
    deps: [data/prepared, runs/inputs/ablate.json]
    outs:
      - runs/ablation: {cache: false, persist: true}  # finished cells are kept

  report:
    wdir: ../..
    cmd: warplab report runs/ablation --out reports/ablation.html
    deps: [runs/inputs/report.json, runs/ablation]
    outs:
      - reports/ablation.html: {cache: false}
