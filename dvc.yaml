stages:
  # DVC can watch only fixed paths and the keys that params.yaml is sure to hold. So this quick
  # stage always runs. It checks the settings, and writes a file for each later stage that changes
  # with whatever else that stage reads: images, weights, further settings and warplab's code.
  source:
    cmd: warplab stage source
    always_changed: true
    outs: [runs/inputs]

  prepare:
    cmd: warplab prepare --out data/prepared
    deps: [runs/inputs/prepare.json]
    params: [data]
    outs: [data/prepared]

  pretrain:
    matrix:
      method: ${compare}
    cmd: >-
      warplab pretrain --data data/prepared --out 'runs/pretrain/${item.method}'
      --set 'pretrain.method=${item.method}'
    deps:
      - data/prepared
      - runs/inputs/pretrain-${item.method}.json
    params:
      - seed
      - pretrain.backbone
      - pretrain.epochs
      - pretrain.minutes
      - pretrain.batch_size
      - pretrain.lr
      - pretrain.init
      - methods.${item.method}
    outs:
      - runs/pretrain/${item.method}

  evaluate:
    matrix:
      method: ${compare}
    cmd: >-
      warplab evaluate 'runs/pretrain/${item.method}' --data data/prepared
      --out 'runs/evaluate/${item.method}'
    deps:
      - data/prepared
      - runs/inputs/evaluate.json
      - runs/pretrain/${item.method}
    params: [seed, evaluate]
    outs:
      - runs/evaluate/${item.method}

  # Names the encoder of pretrain.method, or of the first method if `compare` lacks that one.
  choose:
    cmd: warplab stage choose
    deps: [runs/inputs/choose.json, runs/pretrain]
    params: [pretrain.method]
    outs: [runs/chosen.json]

  # `warplab transfer` from that encoder. Without labels, it leaves a note instead.
  transfer:
    cmd: warplab stage transfer
    deps: [data/prepared, runs/chosen.json, runs/inputs/transfer.json]
    params: [seed, transfer]
    outs: [runs/transfer]

  register:
    cmd: >-
      warplab register $(cat runs/inputs/encoders.txt) --data data/prepared
      --out reports/registry.json
    deps:
      - data/prepared
      - runs/inputs/encoders.txt
      - runs/inputs/register.json
      - runs/pretrain
      # Only so that these come first: a registry that is down then holds up no training.
      - runs/evaluate
      - runs/transfer
    outs:
      # Never restored from a cache, so that a clone fills its own registry.
      - reports/registry.json: {cache: false}

  report:
    cmd: warplab stage report
    deps:
      - reports/registry.json
      - runs/evaluate
      - runs/inputs/report.json
      - runs/pretrain
      - runs/transfer
    outs: [reports/report.html, reports/summary.txt]
    metrics: [reports/metrics.json]
    plots:
      - reports/curves: {x: epoch, y: loss}
