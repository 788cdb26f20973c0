"""Other users of the first GPU, each behind the same few methods, and a way to hold up a stream.

The bare driver is the one that also runs when simulated, which checks the tests themselves.
"""

import contextlib
import ctypes
import threading
from ctypes import byref, c_size_t, c_void_p

NOT_READY = 600
# Each function's version, as in cuda/driver.h.
VERSIONS = {
    "cuInit": 2000,
    "cuDevicePrimaryCtxRetain": 7000,
    "cuCtxPushCurrent": 4000,
    "cuCtxPopCurrent": 4000,
    "cuLaunchHostFunc": 10000,
    "cuMemHostAlloc": 2020,
    "cuMemHostGetFlags": 2030,
    "cuMemsetD32Async": 3020,
    "cuStreamCreate": 2000,
    "cuStreamQuery": 2000,
    "cuStreamSynchronize": 2000,
    "cuStreamWaitValue32": 11070,
    "cuStreamBeginCapture": 10010,
    "cuStreamEndCapture": 10000,
}


class Driver:
    """While it is entered, the first GPU's primary context is this thread's current one."""

    def __init__(self, is_simulated=False):
        self._find = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
        self._delay = 0.01 if is_simulated else 0.5  # The simulated one defers all work anyway.

    def __enter__(self):
        context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxPushCurrent", context)
        return self

    def __exit__(self, *_):
        self.call("cuCtxPopCurrent", byref(c_void_p()))

    def call(self, name, *arguments, also_good=0):
        address, legacy_stream = c_void_p(), ctypes.c_uint64(1)
        self._find(name.encode(), byref(address), VERSIONS[name], legacy_stream, None)
        assert address, f"the driver has no {name}"
        result = ctypes.CFUNCTYPE(ctypes.c_int)(address.value)(*arguments)
        if result not in (0, also_good):
            raise RuntimeError(f"{name} gave CUDA error {result}")
        return result

    def is_idle(self, stream):
        return self.call("cuStreamQuery", handle_of(stream), also_good=NOT_READY) == 0

    def finish(self, stream):
        self.call("cuStreamSynchronize", handle_of(stream))

    @contextlib.contextmanager
    def holding(self, stream):
        """Holds up what is queued in the stream from here on, whatever the GPU's speed.

        Calling what this yields lets the stream go on in a while, and so does leaving.
        """
        address, mapped_on_device = c_void_p(), 2
        self.call("cuMemHostAlloc", byref(address), c_size_t(4), mapped_on_device)
        word, equals = ctypes.c_uint32.from_address(address.value), 1
        word.value = 0
        self.call("cuStreamWaitValue32", handle_of(stream), address, 1, equals)
        timers = []

        def let_go_in(seconds):
            timers.append(threading.Timer(seconds, setattr, (word, "value", 1)))
            timers[-1].start()

        def let_go_soon():
            assert not self.is_idle(stream), "something has waited too early to be the test"
            let_go_in(self._delay)

        let_go_in(10)  # So that a wait which should not be there fails the test, and does not hang.
        try:
            yield let_go_soon
        finally:
            word.value = 1
            for timer in timers:
                timer.cancel()

    def delay(self, stream):
        """Queues a sleep. Unlike holding(), it ends even while no Python thread can run."""
        microseconds = c_void_p(int(self._delay * 2e6))
        self.call("cuLaunchHostFunc", handle_of(stream), ctypes.CDLL(None).usleep, microseconds)

    def new_stream(self):
        stream, non_blocking = c_void_p(), 1
        self.call("cuStreamCreate", byref(stream), non_blocking)
        return stream.value

    def fill(self, stream, tensor, value):
        """Queues it, for a contiguous tensor of int32."""
        address, count = c_void_p(tensor.data_ptr()), c_size_t(tensor.numel())
        self.call("cuMemsetD32Async", address, value, count, handle_of(stream))

    @contextlib.contextmanager
    def capturing(self, stream):
        """In the global mode, which is the strictest. Leaving raises if the capture is ruined."""
        self.call("cuStreamBeginCapture", handle_of(stream), 0)
        try:
            yield
        finally:
            self.call("cuStreamEndCapture", handle_of(stream), byref(c_void_p()))


def handle_of(stream):
    return c_void_p(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))


class Torch:
    def __init__(self, torch):
        self._torch = torch

    def new_stream(self):
        return self._torch.cuda.Stream()

    def fill(self, stream, tensor, value):
        with self._torch.cuda.stream(stream):
            tensor.torch().fill_(value)

    @contextlib.contextmanager
    def capturing(self, stream):
        graph, counter = self._torch.cuda.CUDAGraph(), self._torch.zeros(1, device="cuda").add_(1)
        with self._torch.cuda.graph(graph, stream=stream):
            counter.add_(1)
            yield
            counter.add_(1)
        graph.replay()
        assert counter.item() == 3


class CuPy:
    def __init__(self, cupy):
        self._cupy = cupy

    def new_stream(self):
        return self._cupy.cuda.Stream(non_blocking=True)

    def fill(self, stream, tensor, value):
        with stream:
            self._cupy.asarray(tensor).fill(value)

    @contextlib.contextmanager
    def capturing(self, stream):
        with stream:
            counter = self._cupy.zeros(1)
            counter += 1  # This compiles the kernel.
            stream.synchronize()
            stream.begin_capture(self._cupy.cuda.runtime.streamCaptureModeGlobal)
            try:
                counter += 1
                yield
                counter += 1
            finally:
                graph = stream.end_capture()
            graph.launch()
            assert counter.item() == 3
