# This fast stage runs before all others. It validates the settings, and writes to runs/.inputs the
# hashes of what DVC cannot track: the images in a table, a model alias, warplab's job versions.
# Its output is constant, so running it does not change its dvc.lock.
# `warplab init --upgrade` replaces this file, and keeps a backup.
stages:
  source:
    wdir: ../..
    cmd: warplab stage source --layout 3
    always_changed: true
    outs:
    - runs/.inputs/checked: {persist: true, cache: false}
