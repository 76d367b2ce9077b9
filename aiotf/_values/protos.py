"""The fields of TensorFlow's protocol buffers that aiotf reads or writes.

They live in a descriptor pool and a package of their own, so they cannot clash with TensorFlow's in one
process. Fields left out survive a parse and a serialization as unknown fields. Enums are plain integers.
"""

from typing import Any

from aiotf._util.schemas import message_classes

# Message -> field -> (number, type). A type may start with "repeated", "oneof" or "map" (keyed by string).
# A message declared as "bytes" is parsed only when it is needed.
SCHEMA: dict[str, dict[str, tuple[int, str]]] = {
    "Dim": {"size": (1, "int64")},
    "TensorShapeProto": {"dim": (2, "repeated Dim"), "unknown_rank": (3, "bool")},
    "TensorProto": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "TensorShapeProto"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "repeated float"),
        "int_val": (7, "repeated int32"),
        "string_val": (8, "repeated bytes"),
    },
    "ListValue": {
        "s": (2, "repeated bytes"),
        "i": (3, "repeated int64"),
        "f": (4, "repeated float"),
        "b": (5, "repeated bool"),
        "type": (6, "repeated int32"),
        "shape": (7, "repeated TensorShapeProto"),
        "tensor": (8, "repeated TensorProto"),
        "func": (9, "repeated NameAttrList"),
    },
    "AttrValue": {
        "list": (1, "oneof ListValue"),
        "s": (2, "oneof bytes"),
        "i": (3, "oneof int64"),
        "f": (4, "oneof float"),
        "b": (5, "oneof bool"),
        "type": (6, "oneof int32"),
        "shape": (7, "oneof TensorShapeProto"),
        "tensor": (8, "oneof TensorProto"),
        "placeholder": (9, "oneof string"),
        "func": (10, "oneof NameAttrList"),
    },
    "NameAttrList": {"name": (1, "string"), "attr": (2, "map AttrValue")},
    "NodeDef": {
        "name": (1, "string"),
        "op": (2, "string"),
        "input": (3, "repeated string"),
        "device": (4, "string"),
        "attr": (5, "map AttrValue"),
        "experimental_debug_info": (6, "bytes"),
        "experimental_type": (7, "bytes"),
    },
    "ArgDef": {
        "name": (1, "string"),
        "type": (3, "int32"),
        "type_attr": (4, "string"),
        "number_attr": (5, "string"),
        "type_list_attr": (6, "string"),
        "is_ref": (16, "bool"),
    },
    "AttrDef": {
        "name": (1, "string"),
        "type": (2, "string"),
        "default_value": (3, "AttrValue"),
        "has_minimum": (5, "bool"),
        "minimum": (6, "int64"),
        "allowed_values": (7, "AttrValue"),
    },
    "OpDef": {
        "name": (1, "string"),
        "input_arg": (2, "repeated ArgDef"),
        "output_arg": (3, "repeated ArgDef"),
        "attr": (4, "repeated AttrDef"),
        "is_stateful": (17, "bool"),
        "control_output": (20, "repeated string"),
    },
    "OpList": {"op": (1, "repeated bytes")},
    "AttrConstraint": {"name": (1, "string"), "allowed_values": (2, "AttrValue")},
    "KernelDef": {"device_type": (2, "string"), "constraint": (3, "repeated AttrConstraint")},
    "KernelList": {"kernel": (1, "repeated KernelDef")},
    "HandleShapeAndType": {"dtype": (2, "int32")},
    "HandleData": {"shape_and_type": (2, "repeated HandleShapeAndType")},
    "FunctionDef": {
        "signature": (1, "OpDef"),
        "node_def": (3, "repeated NodeDef"),
        "ret": (4, "map string"),
        "attr": (5, "map AttrValue"),
        "control_ret": (6, "map string"),
        "arg_attr": (7, "repeated bytes"),
    },
    "FunctionDefLibrary": {"function": (1, "repeated bytes")},
    "GraphDef": {"node": (1, "repeated bytes"), "library": (2, "FunctionDefLibrary"), "versions": (4, "bytes")},
    "CooSparse": {
        "values_tensor_name": (1, "string"),
        "indices_tensor_name": (2, "string"),
        "dense_shape_tensor_name": (3, "string"),
    },
    "TypeSpecProto": {"type_spec_class": (1, "int32")},
    "CompositeTensor": {"type_spec": (1, "TypeSpecProto"), "components": (2, "repeated TensorInfo")},
    "TensorInfo": {
        "name": (1, "oneof string"),
        "dtype": (2, "int32"),
        "tensor_shape": (3, "TensorShapeProto"),
        "coo_sparse": (4, "oneof CooSparse"),
        "composite_tensor": (5, "oneof CompositeTensor"),
    },
    "SignatureDef": {
        "inputs": (1, "map TensorInfo"),
        "outputs": (2, "map TensorInfo"),
        "method_name": (3, "string"),
        "defaults": (4, "map TensorProto"),
    },
    "MetaInfoDef": {"tags": (4, "repeated string"), "tensorflow_version": (5, "string")},
    "SaverDef": {
        "filename_tensor_name": (1, "string"),
        "save_tensor_name": (2, "string"),
        "restore_op_name": (3, "string"),
        "version": (7, "int32"),
    },
    "SaveSliceInfoDef": {
        "full_name": (1, "string"),
        "full_shape": (2, "repeated int64"),
        "var_offset": (3, "repeated int64"),
        "var_shape": (4, "repeated int64"),
    },
    "VariableDef": {
        "variable_name": (1, "string"),
        "initializer_name": (2, "string"),
        "snapshot_name": (3, "string"),
        "save_slice_info_def": (4, "SaveSliceInfoDef"),
        "is_resource": (5, "bool"),
    },
    "AssetFileDef": {"tensor_info": (1, "TensorInfo"), "filename": (2, "string")},
    "NodeList": {"value": (1, "repeated string")},
    "AnyList": {"value": (1, "repeated bytes")},
    "CollectionDef": {"node_list": (1, "NodeList"), "bytes_list": (2, "BytesList"), "any_list": (5, "AnyList")},
    "MetaGraphDef": {
        "meta_info_def": (1, "MetaInfoDef"),
        "graph_def": (2, "bytes"),
        "saver_def": (3, "SaverDef"),
        "collection_def": (4, "map CollectionDef"),
        "signature_def": (5, "map SignatureDef"),
        "asset_file_def": (6, "repeated AssetFileDef"),
        "object_graph_def": (7, "bytes"),
    },
    "SavedModel": {"saved_model_schema_version": (1, "int64"), "meta_graphs": (2, "repeated MetaGraphDef")},
    "GPUOptions": {"allow_growth": (4, "bool")},
    "RewriterConfig": {
        "function_optimization": (10, "int32"),
        "disable_meta_optimizer": (19, "bool"),
        "auto_mixed_precision_onednn_bfloat16": (31, "int32"),
    },
    "GraphOptions": {"rewrite_options": (10, "RewriterConfig")},
    "Experimental": {"executor_type": (3, "string"), "optimize_for_static_graph": (12, "bool")},
    "ThreadPoolOptionProto": {"num_threads": (1, "int32"), "global_name": (2, "string")},
    "ConfigProto": {
        "device_count": (1, "map int32"),
        "intra_op_parallelism_threads": (2, "int32"),
        "inter_op_parallelism_threads": (5, "int32"),
        "gpu_options": (6, "GPUOptions"),
        "allow_soft_placement": (7, "bool"),
        "graph_options": (10, "GraphOptions"),
        "use_per_session_threads": (9, "bool"),
        "operation_timeout_in_ms": (11, "int64"),
        "session_inter_op_thread_pool": (12, "repeated ThreadPoolOptionProto"),
        "isolate_session_state": (15, "bool"),
        "experimental": (16, "Experimental"),
    },
    "RunOptions": {
        "trace_level": (1, "int32"),
        "timeout_in_ms": (2, "int64"),
        "inter_op_thread_pool": (3, "int32"),
    },
    "BytesList": {"value": (1, "repeated bytes")},
    "FloatList": {"value": (1, "repeated float")},
    "Int64List": {"value": (1, "repeated int64")},
    "Feature": {
        "bytes_list": (1, "oneof BytesList"),
        "float_list": (2, "oneof FloatList"),
        "int64_list": (3, "oneof Int64List"),
    },
    "Features": {"feature": (1, "map Feature")},
    "Example": {"features": (1, "Features")},
}

_message_class = message_classes(SCHEMA)


def __getattr__(name: str) -> Any:
    """`protos.NodeDef` is the class of that message."""
    if name not in SCHEMA:
        raise AttributeError(name)
    globals()[name] = _message_class(name)
    return globals()[name]
