# This quick stage precedes all others. It checks the settings, and notes in
# runs/.inputs what DVC cannot watch: a table's images, a model's alias, an upgrade.
# Made by warplab: `warplab init --upgrade` writes it anew.
stages:
  source:
    wdir: ../..
    cmd: warplab stage source --layout 3
    always_changed: true
    outs:
    - runs/.inputs/checked: {persist: true, cache: false}
