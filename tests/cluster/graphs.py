import aiotf
from tests.support import ROOT

DIGITS_MODEL = ROOT / "examples" / "digits_model"


def queue_graph(device=None):
    """The run of "take" blocks until one of "put". That of "next" is plain arithmetic."""
    graph = aiotf.Graph()
    x = graph.placeholder("int32", [], name="x")
    graph.op("AddV2", x, 1, name="next", device=device)
    queue = graph.op("FIFOQueueV2", component_types=["int32"], device=device)
    graph.op("QueueEnqueueV2", queue, [x], name="put", device=device)
    graph.op("QueueDequeueV2", queue, component_types=["int32"], name="take", device=device)
    return graph
