"""Explains, at load, the models that TensorFlow would refuse obscurely, or load and then fail to run."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from aiotf._graph.analysis import ancestors, calls_functions
from aiotf._graph.graph import Graph
from aiotf._graph.operation import Operation, Output
from aiotf._loading.initialization import operations_named
from aiotf._ops.registry import registered_ops, reread_registered_ops
from aiotf._program import kinds
from aiotf._program.program import Program
from aiotf._program.traits import Traits
from aiotf._program.writes import storage_of
from aiotf._util.messages import listing
from aiotf._values import protos
from aiotf._values.dtypes import OPAQUE
from aiotf.errors import DataLossError, Error, FailedPreconditionError, NotFoundError

_NO_KERNEL = re.compile(r"No OpKernel was registered to support Op '(\w+)'|No registered '(\w+)' OpKernel")


def check_ops_registered(serialized_graph_def: bytes, path: Path) -> set[str]:
    """Raise with every op that the library lacks, where TensorFlow would name one. Returns the graph's op types."""
    try:
        program = Program.parse(serialized_graph_def)
        used = {node.op for node in program.all_nodes()}
    except (DecodeError, UnicodeDecodeError):
        raise DataLossError(f"The graph in {path} is damaged.") from None
    missing = used - program.functions.keys() - registered_ops().keys()
    if missing and (missing := missing - reread_registered_ops().keys()):
        raise NotFoundError(
            f"The model at {path} uses ops that this TensorFlow lacks: {', '.join(sorted(missing))}. Pass their "
            "library in op_libraries= or --op-library, as a path or a package name such as 'tensorflow_text', or "
            "upgrade TensorFlow."
        )
    return used


def check_checkpoint(graph: Graph, meta_graph: Any, folder: Path) -> None:
    """Raise if variables.index is missing, since TensorFlow then skips the restore and reports success."""
    index = folder / "variables" / "variables.index"
    restore = operations_named(graph, [meta_graph.saver_def.restore_op_name])
    if not index.is_file() and any(operation.type in kinds.VARIABLES for operation in ancestors(restore)):
        raise NotFoundError(f"The model has variables, but {index} is missing. Copy the model's whole folder.")


def no_kernel(op_type: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"It uses {op_type}, which has no kernel for its dtypes on any device of this machine. Run it on the kind of "
        "machine that it was exported for, such as one with a GPU, or export it again without that op."
    )


def op_without_kernel(error: Error) -> str | None:
    """The op that one of TensorFlow's errors complains of, if it is about a kernel."""
    found = _NO_KERNEL.search(str(error))
    return found and (found[1] or found[2])


def with_kernel_remedy(error: Error) -> Error:
    op_type = op_without_kernel(error)
    return error if op_type is None else type(error)(f"The model cannot run. {no_kernel(op_type)} {error}")


class SignatureCheck:
    """What can be told of a loaded model's signatures without running them."""

    def __init__(self, graph: Graph, meta_graph: Any, initializers: Iterable[str]) -> None:
        restore = operations_named(graph, [meta_graph.saver_def.restore_op_name])
        # TF2 restores through a function call, which must reach every variable.
        self._is_tf2 = any(map(calls_functions, restore))
        writers = operations_named(graph, initializers)
        if not self._is_tf2:  # a TF1 model may have a signature that initializes it
            names = [info.name for found in meta_graph.signature_def.values() for info in found.outputs.values()]
            for operation in ancestors(operations_named(graph, names)):
                if calls_functions(operation):
                    writers.append(operation)
                elif kinds.initializes(operation.type):
                    writers.append(operation.inputs[0].op)
        self._initialized = set(map(_storage, filter(_is_state, ancestors(writers))))

    def check(self, traits: Traits, feeds: Collection[Output], fetches: Iterable[Output]) -> None:
        if traits.op_types & kinds.PYTHON_CALLS:
            raise FailedPreconditionError(
                "It calls tf.py_function or tf.numpy_function, whose Python code is not saved with a model. "
                "Rewrite that step in TensorFlow ops, or do it before calling the model."
            )
        if opaque := sorted(feed.name for feed in feeds if feed.dtype in OPAQUE):
            raise FailedPreconditionError(
                f"It takes resource or variant tensors, which cannot be fed: {listing(opaque)}. "
                "Give it ordinary tensors as inputs, and build those inside the graph."
            )
        needed = ancestors([fetch.op for fetch in fetches if fetch not in feeds], feeds)
        placeholders = [operation.outputs[0] for operation in needed if operation.type in kinds.PLACEHOLDERS]
        if unfed := sorted(tensor.name for tensor in placeholders if tensor not in feeds):
            raise FailedPreconditionError(
                f"It needs placeholders that are not among its inputs: {listing(unfed)}. "
                "Add them to its inputs, or make each a constant or a placeholder_with_default."
            )
        lost = sorted(found.name for found in needed if _is_state(found) and _storage(found) not in self._initialized)
        if lost and self._is_tf2:
            raise FailedPreconditionError(
                f"It reads variables or tables that the model does not restore: {listing(lost)}. "
                "tf.saved_model.save does this to a Keras 3 model. Save it with model.export() instead."
            )
        if lost:
            raise FailedPreconditionError(
                f"It reads variables or tables that nothing has given a value: {listing(lost)}. For a graph, name "
                "their initializers in init= or --init. For a SavedModel, copy its whole folder, with variables and "
                "assets."
            )


def _is_state(operation: Operation) -> bool:
    return operation.type in kinds.VARIABLES or operation.type in kinds.TABLES


def _storage(operation: Operation) -> str:
    return storage_of(protos.NodeDef.FromString(operation.to_node_def()))
