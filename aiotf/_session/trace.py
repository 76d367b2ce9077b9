"""The trace in a run's metadata."""

from aiotf._stopping.names import visible_name, with_original_names
from aiotf._util.schemas import message_classes

RunMetadata = message_classes(
    {
        "NodeExecStats": {
            "node_name": (1, "string"),
            "timeline_label": (8, "string"),
            "all_start_nanos": (13, "int64"),
            "all_end_rel_nanos": (16, "int64"),
        },
        "DeviceStepStats": {"device": (1, "string"), "node_stats": (2, "repeated NodeExecStats")},
        "StepStats": {"dev_stats": (1, "repeated DeviceStepStats")},
        "RunMetadata": {"step_stats": (1, "StepStats")},
    }
)("RunMetadata")


def with_users_names(metadata: bytes) -> bytes:
    """Without the nodes that make a run stoppable. Partition graphs are left to show what really ran."""
    message = RunMetadata.FromString(metadata)
    for device in message.step_stats.dev_stats:
        nodes = [node for node in device.node_stats if visible_name(node.node_name) is not None]
        for node in nodes:
            node.node_name = with_original_names(node.node_name)
            node.timeline_label = with_original_names(node.timeline_label)
        del device.node_stats[:]
        device.node_stats.extend(nodes)
    return bytes(message.SerializeToString())
