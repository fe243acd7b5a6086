"""What the CUDA driver and HIP have in common: the same calls with the same arguments, under different names."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import cached_property, partial

from nibble_runtime.devices import releases
from nibble_runtime.devices.device import InstalledGpu
from nibble_runtime.devices.gpu import KernelArgument, Work
from nibble_runtime.element_type import Array
from nibble_runtime.errors import Error, InternalError
from nibble_runtime.executable import Kernel

_STREAM_NON_BLOCKING = 1
_CAPTURE_THREAD_LOCAL, _CAPTURE_RELAXED = 1, 2
_EVENT_UNTIMED = 2


def argument_pointers(arguments: Sequence[KernelArgument]) -> object:
    """A launch's `kernelParams`: a C array with a pointer to each argument's bytes. It keeps them alive."""
    values = [x if isinstance(x, bytes) else x.to_bytes(8, "little", signed=x < 0) for x in arguments]
    return (c_char_p * len(values))(*values)


class StreamDriver:
    """The part of a `Driver` that CUDA and HIP share. Calls go by HIP's names, without the prefix."""

    def __init__(self, gpu: InstalledGpu) -> None:
        self.gpu = gpu
        self._owned = ExitStack()
        self._finished: c_void_p | None = None  # An event after the last work on a caller's stream.

    def _call(self, name: str, *arguments: object) -> None:
        """Calls the driver, and raises unless that succeeds."""
        raise NotImplementedError

    def _release(self, name: str, argument: object) -> None:
        """Makes a clean-up call, ignoring failure: every call fails once a kernel has faulted, which was reported."""
        raise NotImplementedError

    def _selected(self) -> AbstractContextManager[None]:
        """Makes this the thread's GPU, and gives the thread its own choice back afterwards."""
        raise NotImplementedError

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the GPU current, in the relaxed capture mode.

        In the default mode, allocating, freeing or waiting would invalidate another library's capture.
        No call can tell that one is open. The relaxed mode is the drivers' way to say that ours are no part of it.
        """
        mode = c_int(_CAPTURE_RELAXED)
        with self._selected():
            self._call("ThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                self._release("ThreadExchangeStreamCaptureMode", byref(mode))

    def _create(self, create: str, destroy: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self._call(create, byref(handle), *arguments)
        self._owned.callback(self._release, destroy, handle)
        return handle

    @cached_property
    def _stream(self) -> c_void_p:
        return self._create("StreamCreateWithFlags", "StreamDestroy", _STREAM_NON_BLOCKING)

    @cached_property
    def _events(self) -> list[c_void_p]:
        return [self._create("EventCreateWithFlags", "EventDestroy", 0) for _ in range(2)]

    def allocate(self, size: int) -> int:
        return self._create("Malloc", "Free", c_size_t(max(size, 1))).value or 0

    def upload(self, address: int, data: Array) -> None:
        self._call("MemcpyHtoDAsync", c_void_p(address), c_void_p(data.ctypes.data), c_size_t(data.size), self._stream)

    def download(self, address: int, data: Array) -> None:
        self._call("MemcpyDtoHAsync", c_void_p(data.ctypes.data), c_void_p(address), c_size_t(data.size), self._stream)
        self.synchronize()

    def copy(self, destination: int, source: int, size: int) -> None:
        self._call("MemcpyDtoDAsync", c_void_p(destination), c_void_p(source), c_size_t(size), self._stream)

    def load(self, kernel: Kernel) -> int:
        module, function = self._create("ModuleLoadData", "ModuleUnload", bytes(kernel.code)), c_void_p()
        self._call("ModuleGetFunction", byref(function), module, kernel.symbol.encode())
        return function.value or 0

    def record(self, work: Work) -> Work:
        graph, stream = c_void_p(), self._stream
        with releases.deferred():
            self._call("StreamBeginCapture", stream, _CAPTURE_THREAD_LOCAL)
            try:
                work(stream)
            finally:
                self._call("StreamEndCapture", stream, byref(graph))
                self._owned.callback(self._release, "GraphDestroy", graph)
        instance = self._create("GraphInstantiateWithFlags", "GraphExecDestroy", graph, c_uint64(0))
        return partial(self._call, "GraphLaunch", instance)

    def submit(self, work: Work) -> None:
        work(self._stream)

    def submit_on(self, stream: int, work: Work) -> None:
        self.make_wait(stream)
        if not self._finished:
            self._finished = self._create("EventCreateWithFlags", "EventDestroy", _EVENT_UNTIMED)
            self._owned.callback(self._release, "EventSynchronize", self._finished)  # Before its code is unloaded.
        try:
            work(c_void_p(stream))
        finally:
            self._call("EventRecord", self._finished, c_void_p(stream))

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        if stream:  # The default stream cannot be captured.
            self._call("StreamIsCapturing", c_void_p(stream), byref(status))
        return bool(status.value)

    def make_wait(self, stream: int | None = None) -> None:
        if self._finished:
            self._call("StreamWaitEvent", self._stream if stream is None else c_void_p(stream), self._finished, 0)

    def synchronize(self) -> None:
        self._call("StreamSynchronize", self._stream)

    def seconds(self, work: Work) -> float:
        (start, end), milliseconds = self._events, c_float()
        self.submit(work)  # Keeps the GPU busy while the timed work is being submitted.
        self._call("EventRecord", start, self._stream)
        self.submit(work)
        self._call("EventRecord", end, self._stream)
        self._call("EventSynchronize", end)
        self._call("EventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value / 1000

    def close(self) -> None:
        releases.release(self._release_all)

    def _release_all(self) -> None:
        with suppress(Error, InternalError), self.current():
            self._owned.close()
