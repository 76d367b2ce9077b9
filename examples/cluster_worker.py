"""One task of a TensorFlow cluster: `python examples/cluster_worker.py TASK HOST:PORT HOST:PORT ...`.

TensorFlow's server listens on every interface, whatever the host, and has no authentication: whoever reaches
the port can run any op, and so read and write files, as this user. Run it only on a network that you trust.
"""

import sys

import tensorflow as tf

if __name__ == "__main__":
    task, *addresses = sys.argv[1:]
    server = tf.distribute.Server({"worker": addresses}, task_index=int(task))
    print(f"Serving grpc://{addresses[int(task)]} on every interface, with no authentication", flush=True)
    server.join()
