"""A logical device: its queue, its health, and the making and destroying of its objects."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial

from ..errors import DeviceError
from . import vk
from .adapter import Adapter
from .vk import NULL, CData, ffi, lib

FORKED = (
    "Vulkan does not survive fork(): open the first Session after forking, "
    'or start processes with the "spawn" method'
)
_contexts: weakref.WeakSet["Context"] = weakref.WeakSet()


class Context:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._handle = adapter.create_device()
        self.raw = self._handle.raw
        queue = ffi.new("VkQueue *")
        lib.vkGetDeviceQueue(self.raw, adapter.queue_family, 0, queue)
        self.queue = queue[0]
        # Re-entrant, because the garbage collector can destroy an object at any moment.
        self.queue_lock = threading.RLock()
        self.failure: str | None = None
        """Why the device can never be used again."""
        self.unsettled = False
        """Whether someone stopped waiting for work that may still be running."""
        self._users: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
        _contexts.add(self)
        # Registered after the handles' own exit hook, so that it runs before.
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)

    def user_lock(self) -> "threading.RLock":
        """A lock to hold while using the device. The interpreter's exit waits for it."""
        lock = threading.RLock()
        with self.queue_lock:
            self._users.add(lock)
        return lock

    def ensure_ready(self) -> None:
        """Raise if the device is unusable, and let abandoned work finish."""
        if self.unsettled and not self.failure:
            self.check(self._settle(), "finish interrupted work")
        if self.failure:
            raise DeviceError(self.failure)

    def check(self, result: int, action: str) -> None:
        if result == lib.VK_ERROR_DEVICE_LOST:
            self.failure = "the device was lost: open a new Session"
        vk.check(result, action)

    def create(self, kind: str, **fields: object) -> vk.Handle:
        """Make an object whose functions and structure are named regularly, such as "Fence"."""
        self.ensure_ready()
        created = ffi.new(f"Vk{kind} *")
        info = vk.struct(f"Vk{kind}CreateInfo", **fields)
        result = getattr(lib, f"vkCreate{kind}")(self.raw, info, NULL, created)
        self.check(result, f"create a Vulkan {kind}")
        return self.own(created[0], getattr(lib, f"vkDestroy{kind}"))

    def own(self, raw: CData, destroy: Callable[[CData, CData, CData], None]) -> vk.Handle:
        return vk.Handle(raw, partial(self._destroy, destroy))

    def _destroy(self, destroy: Callable[[CData, CData, CData], None], raw: CData) -> None:
        if self.unsettled:
            self._settle()
        destroy(self.raw, raw, NULL)

    def _settle(self) -> int:
        with self.queue_lock:
            result: int = lib.vkQueueWaitIdle(self.queue)
            self.unsettled = False
        return result

    def _stop(self) -> None:
        """Let daemon threads finish their calls, and refuse new ones."""
        if self._handle.process != os.getpid():
            return
        self.failure = "the interpreter is exiting"
        with self.queue_lock:
            users = list(self._users)
        for lock in users:
            with lock:
                pass


def _stop_all() -> None:
    for context in list(_contexts):
        context._stop()


def _disown_all() -> None:
    for context in _contexts:
        context.failure = FORKED


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
