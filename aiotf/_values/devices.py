"""The devices of a session or an eager context."""

from dataclasses import dataclass

from aiotf.native import Handle, call, with_gil


@dataclass(frozen=True)
class Device:
    """Something that TensorFlow can run ops on.

    name: the full name, such as "/job:localhost/replica:0/task:0/device:CPU:0".
    type: such as "CPU" or "GPU".
    memory_bytes: TensorFlow's limit for the device. For a CPU it is nominal, and nothing enforces it.
    """

    name: str
    type: str
    memory_bytes: int


def take_device_list(pointer: int) -> list[Device]:
    """Read a TF_DeviceList, and free it."""
    with Handle("device list", pointer, with_gil.TF_DeleteDeviceList):
        return [
            Device(
                call(with_gil.TF_DeviceListName, pointer, index).decode(),
                call(with_gil.TF_DeviceListType, pointer, index).decode(),
                call(with_gil.TF_DeviceListMemoryBytes, pointer, index),
            )
            for index in range(with_gil.TF_DeviceListCount(pointer))
        ]
