"""Run each line of stdin as a stage, through a shell as DVC does, and print its exit code."""

import os
import subprocess
import sys
from pathlib import Path

path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
for line in sys.stdin:
    environment = os.environ | {"DVC_STAGE": line.split()[0], "PATH": path}
    process = subprocess.run(["bash", "-c", f"warplab stage {line.strip()}"], env=environment)
    print(process.returncode, flush=True)
