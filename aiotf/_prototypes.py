"""The C functions that aiotf calls, each declared once: name -> (result, *arguments).

Pointers of every type travel as plain integers.
"""

from ctypes import Structure, c_char_p, c_int, c_int64, c_size_t, c_ubyte, c_void_p
from typing import Any

from aiotf._eager_prototypes import EAGER_PROTOTYPES


class Port(Structure):
    """TF_Output and TF_Input."""

    _fields_ = (("operation", c_void_p), ("index", c_int))


class Buffer(Structure):
    """TF_Buffer."""

    _fields_ = (("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p))


P = c_void_p
STATUS = c_void_p

PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "TF_Version": (c_char_p,),
    # Statuses and buffers
    "TF_NewStatus": (P,),
    "TF_DeleteStatus": (None, STATUS),
    "TF_SetStatus": (None, STATUS, c_int, c_char_p),
    "TF_GetCode": (c_int, STATUS),
    "TF_Message": (c_char_p, STATUS),
    "TF_NewBuffer": (P,),
    "TF_DeleteBuffer": (None, P),
    # Tensors
    "TF_AllocateTensor": (P, c_int, P, c_int, c_size_t),
    "TF_TensorFromProto": (None, P, P, STATUS),
    "TF_DeleteTensor": (None, P),
    "TF_TensorType": (c_int, P),
    "TF_NumDims": (c_int, P),
    "TF_Dim": (c_int64, P, c_int),
    "TF_TensorByteSize": (c_size_t, P),
    "TF_TensorData": (P, P),
    "TF_StringInit": (None, P),
    "TF_StringCopy": (None, P, c_char_p, c_size_t),
    "TF_StringGetDataPointer": (P, P),
    "TF_StringGetSize": (c_size_t, P),
    # The registry of ops
    "TF_GetAllOpList": (P,),
    "TF_GetRegisteredKernelsForOp": (P, c_char_p, STATUS),
    "TF_LoadLibrary": (P, c_char_p, STATUS),
    # Graphs
    "TF_NewGraph": (P,),
    "TF_DeleteGraph": (None, P),
    "TF_NewImportGraphDefOptions": (P,),
    "TF_DeleteImportGraphDefOptions": (None, P),
    "TF_ImportGraphDefOptionsSetPrefix": (None, P, c_char_p),
    "TF_ImportGraphDefOptionsAddInputMapping": (None, P, c_char_p, c_int, Port),
    "TF_ImportGraphDefOptionsRemapControlDependency": (None, P, c_char_p, P),
    "TF_GraphImportGraphDef": (None, P, P, P, STATUS),
    "TF_GraphToGraphDef": (None, P, P, STATUS),
    "TF_GraphOperationByName": (P, P, c_char_p),
    "TF_GraphNextOperation": (P, P, P),
    "TF_GraphGetTensorNumDims": (c_int, P, Port, STATUS),
    "TF_GraphGetTensorShape": (None, P, Port, P, c_int, STATUS),
    "TF_GraphGetOpDef": (None, P, c_char_p, P, STATUS),
    "TF_GetHandleShapeAndType": (P, P, Port),
    "TF_SetHandleShapeAndType": (None, P, Port, c_char_p, c_size_t, STATUS),
    "TF_AddGradients": (None, P, P, c_int, P, c_int, P, STATUS, P),
    # Functions
    "TF_GraphToFunctionWithControlOutputs": (
        *(P, P, c_char_p, c_ubyte),
        *(c_int, P, c_int, P, c_int, P, P),  # the body, inputs and outputs
        *(c_int, P, P, P, c_char_p, STATUS),
    ),
    "TF_FunctionImportFunctionDef": (P, c_char_p, c_size_t, STATUS),
    "TF_GraphCopyFunction": (None, P, P, P, STATUS),
    "TF_GraphNumFunctions": (c_int, P),
    "TF_GraphGetFunctions": (c_int, P, P, c_int, STATUS),
    "TF_FunctionToFunctionDef": (None, P, P, STATUS),
    "TF_DeleteFunction": (None, P),
    # Operations
    "TF_NewOperation": (P, P, c_char_p, c_char_p),
    "TF_SetDevice": (None, P, c_char_p),
    "TF_AddInput": (None, P, Port),
    "TF_AddInputList": (None, P, P, c_int),
    "TF_AddControlInput": (None, P, P),
    "TF_SetAttrValueProto": (None, P, c_char_p, c_char_p, c_size_t, STATUS),
    "TF_FinishOperation": (P, P, STATUS),
    "TF_OperationName": (c_char_p, P),
    "TF_OperationOpType": (c_char_p, P),
    "TF_OperationDevice": (c_char_p, P),
    "TF_OperationNumOutputs": (c_int, P),
    "TF_OperationOutputType": (c_int, Port),
    "TF_OperationNumInputs": (c_int, P),
    "TF_OperationAllInputs": (None, P, P, c_int),
    "TF_OperationNumControlInputs": (c_int, P),
    "TF_OperationGetControlInputs": (c_int, P, P, c_int),
    "TF_OperationNumControlOutputs": (c_int, P),
    "TF_OperationGetControlOutputs": (c_int, P, P, c_int),
    "TF_OperationOutputNumConsumers": (c_int, Port),
    "TF_OperationOutputConsumers": (c_int, Port, P, c_int),
    "TF_OperationToNodeDef": (None, P, P, STATUS),
    # Sessions
    "TF_NewSessionOptions": (P,),
    "TF_DeleteSessionOptions": (None, P),
    "TF_SetTarget": (None, P, c_char_p),
    "TF_SetConfig": (None, P, c_char_p, c_size_t, STATUS),
    "TF_NewSession": (P, P, P, STATUS),
    "TF_LoadSessionFromSavedModel": (P, P, P, c_char_p, P, c_int, P, P, STATUS),
    "TF_SessionRun": (None, P, P, P, P, c_int, P, P, c_int, P, c_int, P, STATUS),
    "TF_CloseSession": (None, P, STATUS),
    "TF_DeleteSession": (None, P, STATUS),
    "TF_SessionListDevices": (P, P, STATUS),
    "TF_DeleteDeviceList": (None, P),
    "TF_DeviceListCount": (c_int, P),
    "TF_DeviceListName": (c_char_p, P, c_int, STATUS),
    "TF_DeviceListType": (c_char_p, P, c_int, STATUS),
    "TF_DeviceListMemoryBytes": (c_int64, P, c_int, STATUS),
    **EAGER_PROTOTYPES,
}
