"""The fields of TF Serving's messages that the server and warm-up read or write. Others are passed over."""

from aiotf._util.schemas import Schema, message_classes
from aiotf._values import protos
from aiotf._values.dtypes import DType

_DTYPE_SPELLINGS = {DType.float16: "half", DType.float32: "float", DType.float64: "double"}
DTYPE_NAMES = {dtype: f"DT_{_DTYPE_SPELLINGS.get(dtype, dtype.name).upper()}" for dtype in DType}

# An example is declared as bytes, since the graph parses it.
SCHEMA: Schema = {
    "Int64Value": {"value": (1, "int64")},
    "Any": {"type_url": (1, "string"), "value": (2, "bytes")},
    "Dim": {**protos.SCHEMA["Dim"], "name": (2, "string")},
    "TensorShapeProto": protos.SCHEMA["TensorShapeProto"],
    "TensorProto": {
        **protos.SCHEMA["TensorProto"],
        "dtype": (1, "DataType"),
        "double_val": (6, "repeated double"),
        "scomplex_val": (9, "repeated float"),
        "int64_val": (10, "repeated int64"),
        "bool_val": (11, "repeated bool"),
        "dcomplex_val": (12, "repeated double"),
        "half_val": (13, "repeated int32"),
        "uint32_val": (16, "repeated uint32"),
        "uint64_val": (17, "repeated uint64"),
    },
    "ModelSpec": {
        "name": (1, "string"),
        "version": (2, "oneof Int64Value"),
        "version_label": (4, "oneof string"),
        "signature_name": (3, "string"),
    },
    "PredictRequest": {
        "model_spec": (1, "ModelSpec"),
        "inputs": (2, "map TensorProto"),
        "output_filter": (3, "repeated string"),
    },
    "PredictResponse": {"outputs": (1, "map TensorProto"), "model_spec": (2, "ModelSpec")},
    "ExampleList": {"examples": (1, "repeated bytes")},
    "ExampleListWithContext": {"examples": (1, "repeated bytes"), "context": (2, "bytes")},
    "Input": {
        "example_list": (1, "oneof ExampleList"),
        "example_list_with_context": (2, "oneof ExampleListWithContext"),
    },
    "ClassificationRequest": {"model_spec": (1, "ModelSpec"), "input": (2, "Input")},
    "Class": {"label": (1, "string"), "score": (2, "float")},
    "Classifications": {"classes": (1, "repeated Class")},
    "ClassificationResult": {"classifications": (1, "repeated Classifications")},
    "ClassificationResponse": {"result": (1, "ClassificationResult"), "model_spec": (2, "ModelSpec")},
    "RegressionRequest": {"model_spec": (1, "ModelSpec"), "input": (2, "Input")},
    "Regression": {"value": (1, "float")},
    "RegressionResult": {"regressions": (1, "repeated Regression")},
    "RegressionResponse": {"result": (1, "RegressionResult"), "model_spec": (2, "ModelSpec")},
    "TensorInfo": {"name": (1, "string"), "dtype": (2, "DataType"), "tensor_shape": (3, "TensorShapeProto")},
    "SignatureDef": {
        "inputs": (1, "map TensorInfo"),
        "outputs": (2, "map TensorInfo"),
        "method_name": (3, "string"),
        "defaults": (4, "map TensorProto"),
    },
    "SignatureDefMap": {"signature_def": (1, "map SignatureDef")},
    "GetModelMetadataRequest": {"model_spec": (1, "ModelSpec"), "metadata_field": (2, "repeated string")},
    "GetModelMetadataResponse": {"model_spec": (1, "ModelSpec"), "metadata": (2, "map Any")},
    "StatusProto": {"error_code": (1, "Code"), "error_message": (2, "string")},
    "ModelVersionStatus": {"version": (1, "int64"), "state": (2, "State"), "status": (3, "StatusProto")},
    "GetModelStatusRequest": {"model_spec": (1, "ModelSpec")},
    "GetModelStatusResponse": {"model_version_status": (1, "repeated ModelVersionStatus")},
    "InferenceTask": {"model_spec": (1, "ModelSpec")},
    "MultiInferenceRequest": {"tasks": (1, "repeated InferenceTask"), "input": (2, "Input")},
    "ClassifyLog": {"request": (1, "ClassificationRequest")},
    "RegressLog": {"request": (1, "RegressionRequest")},
    "MultiInferenceLog": {"request": (1, "MultiInferenceRequest")},
    "PredictLog": {"request": (1, "PredictRequest")},
    "PredictionLog": {
        "classify_log": (2, "oneof ClassifyLog"),
        "regress_log": (3, "oneof RegressLog"),
        "multi_inference_log": (4, "oneof MultiInferenceLog"),
        "predict_log": (6, "oneof PredictLog"),
    },
}

message_class = message_classes(
    SCHEMA,
    {
        "DataType": {"DT_INVALID": 0, **{name: int(dtype) for dtype, name in DTYPE_NAMES.items()}},
        "Code": {"OK": 0},
        "State": {"UNKNOWN": 0, "AVAILABLE": 30},
    },
)
