"""State that stays on the GPU, and moves only when the other side needs it."""

from __future__ import annotations

import weakref

from staticgraph.backends.cupy.device import Device
from staticgraph.backends.storage import Stored
from staticgraph.ir.dtypes import Array


class DeviceCopy:
    """The mirror of a variable. Whoever writes on the host downloads first, and then counts a new version."""

    def __init__(self, variable: Stored, device: Device) -> None:
        self.device, self.memory = device, device.empty((variable.nbytes,))
        self.ahead = False  # A kernel may have written it since the last download.
        self._variable = weakref.proxy(variable)
        self._agreed = -1  # The version at which both sides were last equal.

    def download(self, host: Array) -> None:
        if self.ahead:
            with self.device.active():
                self.device.download(host, self.memory.data.ptr)
                self.device.synchronize()
            self.ahead, self._agreed = False, self._variable.version

    def refresh(self) -> None:
        """Start an upload, if the host has the newer value."""
        if not self.ahead and self._agreed != (version := self._variable.version):
            self.device.upload(self.memory.data.ptr, self._variable.host())
            self._agreed = version


def device_copy(variable: Stored, device: Device) -> DeviceCopy:
    if not isinstance(variable.mirror, DeviceCopy):
        variable.mirror = DeviceCopy(variable, device)
    return variable.mirror
