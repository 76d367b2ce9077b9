"""From process start to the first prediction of the MLP: time, peak memory, and the loop's longest stall."""

import compileall
import json
import statistics
import subprocess
import sys
import time

import aiotf
from benchmarks import harness, models

OURS = """
import asyncio, numpy, aiotf
async def main():
    watcher = asyncio.create_task(watch_loop())
    async with await aiotf.Model.load(sys.argv[1]) as model:
        await model.predict(numpy.ones((1, 256), numpy.float32))
        report()
async def watch_loop():
    while True:
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        stalls.append(time.perf_counter() - before - 0.001)
asyncio.run(main())
"""
SIGNATURE = """
import tensorflow as tf
loaded = tf.saved_model.load(sys.argv[1])
loaded.signatures["serving_default"](x=tf.ones((1, 256)))
report()
"""
SESSION = """
import numpy, tensorflow as tf
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    signature = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1]).signature_def["serving_default"]
    session.run(signature.outputs["output_0"].name, {signature.inputs["x"].name: numpy.ones((1, 256))})
    report()
"""
# ru_maxrss would count the parent's memory too.
PRELUDE = """
import json, os, re, sys, time
stalls = [0]
def report():
    peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
    print(json.dumps([time.time(), peak, max(stalls)]), flush=True)
    os._exit(0)
"""


def launch(program: str) -> tuple[float, float, float]:
    command = [sys.executable, "-c", PRELUDE + program, models.path_of("mlp")]
    start = time.time()
    answered, peak_mb, stall = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return answered - start, peak_mb, stall


if __name__ == "__main__":
    compileall.compile_dir(aiotf.__path__[0], quiet=1)  # as an install does, and has done for the peers
    programs = {"aiotf": OURS, "tf.saved_model.load": SIGNATURE, "tf.compat.v1.Session": SESSION}
    rounds = [{name: launch(program) for name, program in programs.items()} for _ in range(harness.ROUNDS)]
    seconds, peak = ({name: statistics.median(r[name][i] for r in rounds) for name in programs} for i in (0, 1))
    harness.print_table(["", "Seconds", "Peak MB"], ([n, f"{seconds[n]:.2f}", f"{peak[n]:.0f}"] for n in programs))
    our_seconds, our_peak = seconds.pop("aiotf"), peak.pop("aiotf")
    print("Sooner:", harness.against(min(seconds.values()) / our_seconds, 4))
    print("Share of the memory:", harness.within(our_peak / min(peak.values()), 0.75))
    print("Longest stall of the loop in any round, ms:", harness.within(max(r["aiotf"][2] for r in rounds) * 1e3, 50))
