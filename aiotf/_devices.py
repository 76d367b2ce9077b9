"""The devices of a session or an eager context."""

from dataclasses import dataclass

from aiotf.native import Handle, call, quick


@dataclass(frozen=True)
class Device:
    name: str
    type: str
    memory_bytes: int


def take_device_list(pointer: int) -> list[Device]:
    """Read a TF_DeviceList, and free it."""
    with Handle("device list", pointer, quick.TF_DeleteDeviceList):
        return [
            Device(
                call(quick.TF_DeviceListName, pointer, index).decode(),
                call(quick.TF_DeviceListType, pointer, index).decode(),
                call(quick.TF_DeviceListMemoryBytes, pointer, index),
            )
            for index in range(quick.TF_DeviceListCount(pointer))
        ]
