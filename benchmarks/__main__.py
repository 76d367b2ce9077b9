"""Runs the benchmarks, each in a fresh process: all of them, or those named, as in `python -m benchmarks predict`."""

import subprocess
import sys
from pathlib import Path

available = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
chosen = sys.argv[1:] or available
if unknown := set(chosen) - set(available):
    sys.exit(f"No benchmark named {', '.join(sorted(unknown))}. There are: {', '.join(available)}.")
for name in chosen:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.bench_{name}"], check=True)
