"""Building a graph: its time and memory as it grows, against `tf.raw_ops` in a `tf.Graph`."""

import gc
import json
import subprocess
import sys
import time

from benchmarks.harness import against, print_table

SIZES = (10_000, 100_000)


def with_aiotf(nodes):
    import aiotf

    graph = aiotf.Graph()
    x = y = graph.placeholder("float32", [8, 8])
    for _ in range(nodes // 4):
        y = graph.op("Tanh", graph.op("AddV2", graph.op("MatMul", y, x, transpose_b=True), 1.0))
    return graph


def with_raw_ops(nodes):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        x = y = tf.raw_ops.Placeholder(dtype=tf.float32, shape=[8, 8])
        for _ in range(nodes // 4):
            y = tf.raw_ops.Tanh(x=tf.raw_ops.AddV2(x=tf.raw_ops.MatMul(a=y, b=x, transpose_b=True), y=1.0))
    return graph


CONTENDERS = {"aiotf": with_aiotf, "tf.raw_ops": with_raw_ops}


def resident_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmRSS"))


def measure(contender):
    """Seconds and bytes for each size. Every graph is kept, so that no later one reuses its memory."""
    build = CONTENDERS[contender]
    graphs, figures = [build(100)], []
    for nodes in SIZES:
        gc.collect()
        memory, start = resident_bytes(), time.perf_counter()
        graphs.append(build(nodes))
        figures.append((time.perf_counter() - start, resident_bytes() - memory))
    return figures


def measure_apart(contender):
    """In a fresh process, where no freed memory hides growth. Once, as tf.raw_ops takes half a minute."""
    command = [sys.executable, "-m", "benchmarks.bench_graph", contender]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main():
    seconds, memory = {}, {}
    for name in CONTENDERS:
        for nodes, figures in zip(SIZES, measure_apart(name), strict=True):
            seconds[name, nodes], memory[name, nodes] = figures
    print_table(
        ["Builder", "Nodes", "Seconds", "µs a node", "Bytes a node"],
        (
            [name, f"{n:,}", f"{taken:.2f}", f"{taken / n * 1e6:.0f}", f"{memory[name, n] / n:,.0f}"]
            for (name, n), taken in seconds.items()
        ),
    )
    small, large = SIZES
    print(f"Faster than tf.raw_ops: {against(seconds['tf.raw_ops', large] / seconds['aiotf', large], 1)}")
    for label, figures in (("time", seconds), ("memory", memory)):
        growth = figures["aiotf", large] / figures["aiotf", small]
        print(f"{large // small} times the nodes take {growth:.1f} times the {label}.")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        main()
