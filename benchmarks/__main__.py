"""Run every benchmark, each in a process of its own: python -m benchmarks"""

import subprocess
import sys

for name in ("event", "spiking", "modules", "transients", "fixed", "integer", "product"):
    print(f"\n{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
