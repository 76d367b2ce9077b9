"""The C functions of eager execution, in the form of `_prototypes`."""

from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

P = c_void_p
STATUS = c_void_p

EAGER_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    # Contexts
    "TFE_NewContextOptions": (P,),
    "TFE_DeleteContextOptions": (None, P),
    "TFE_ContextOptionsSetConfig": (None, P, c_char_p, c_size_t, STATUS),
    "TFE_NewContext": (P, P, STATUS),
    "TFE_DeleteContext": (None, P),
    "TFE_ContextListDevices": (P, P, STATUS),
    "TFE_ContextAddFunctionDef": (None, P, c_char_p, c_size_t, STATUS),
    # Executors
    "TFE_NewExecutor": (P, c_bool, c_bool, c_int),
    "TFE_DeleteExecutor": (None, P),
    "TFE_ExecutorWaitForAllPendingNodes": (None, P, STATUS),
    "TFE_ExecutorClearError": (None, P),
    "TFE_ContextGetExecutorForThread": (P, P),
    "TFE_ContextSetExecutorForThread": (None, P, P),
    # Tensor handles
    "TFE_NewTensorHandleFromTensor": (P, P, P, STATUS),
    "TFE_DeleteTensorHandle": (None, P),
    "TFE_TensorHandleNumDims": (c_int, P, STATUS),
    "TFE_TensorHandleDim": (c_int64, P, c_int, STATUS),
    "TFE_TensorHandleDeviceMemorySize": (c_size_t, P, STATUS),
    "TFE_TensorHandleDeviceName": (c_char_p, P, STATUS),
    "TFE_TensorHandleBackingDeviceName": (c_char_p, P, STATUS),
    "TFE_TensorHandleResolve": (P, P, STATUS),
    "TFE_TensorHandleCopyToDevice": (P, P, P, c_char_p, STATUS),
    # Ops
    "TFE_NewOp": (P, P, c_char_p, STATUS),
    "TFE_DeleteOp": (None, P),
    "TFE_OpSetDevice": (None, P, c_char_p, STATUS),
    "TFE_OpAddInput": (None, P, P, STATUS),
    "TFE_OpSetAttrValueProto": (None, P, c_char_p, c_char_p, c_size_t, STATUS),
    "TFE_OpSetCancellationManager": (None, P, P, STATUS),
    "TFE_Execute": (None, P, P, P, STATUS),
    # Cancellation
    "TFE_NewCancellationManager": (P,),
    "TFE_CancellationManagerStartCancel": (None, P),
    "TFE_DeleteCancellationManager": (None, P),
}
