"""Files mapped end to end into one range of addresses, and read ahead of their use."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

_MAP_FIXED = 0x10
_PAGES_SAMPLED = 500
_READERS = 8
# The kernel cuts a longer request down to the disk's read-ahead size, of which this is the usual.
_BYTES_PER_REQUEST = 128 << 10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]


class MappedFiles:
    def __init__(self, paths: list[str], sizes: list[int], unit: int) -> None:
        """Each file starts at a multiple of `unit` bytes."""
        alignment = np.lcm(mmap.PAGESIZE, unit)
        edges = np.cumsum([0, *(-(-size // alignment) * alignment for size in sizes)])
        self.starts, self._sizes = edges[:-1], np.array(sizes)
        # Being read-only, this takes addresses and no memory. It unmaps the files when it is freed.
        self._range = mmap.mmap(-1, max(edges[-1], alignment), mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.address = np.frombuffer(self._range, np.uint8).ctypes.data
        for path, size, start in zip(paths, sizes, self.starts.tolist(), strict=True):
            if size:
                with open(path, "rb") as file:
                    at, flags = self.address + start, mmap.MAP_SHARED | _MAP_FIXED
                    if _libc.mmap(at, size, mmap.PROT_READ, flags, file.fileno(), 0) != at:
                        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)

    def as_tensor(self, columns: int) -> tf.Tensor:
        """The mapping itself, and no copy."""
        # NumPy exports no read-only array through DLPack. Nothing writes to this one.
        writable: Any = (ctypes.c_uint8 * len(self._range)).from_address(self.address)
        writable.owner = self._range
        array = np.frombuffer(writable, np.uint8).reshape(-1, columns)
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())

    def cached_share(self) -> float:
        """Of the files' pages, by a sample."""
        places = np.linspace(0, self._sizes.sum(), _PAGES_SAMPLED, endpoint=False).astype(np.int64)
        ends = np.cumsum(self._sizes)
        files = np.minimum(np.searchsorted(ends, places, "right"), len(ends) - 1)
        offsets = self.starts[files] + places - (ends - self._sizes)[files]
        state, cached = ctypes.create_string_buffer(1), 0
        for page in (offsets // mmap.PAGESIZE).tolist():
            _libc.mincore(self.address + page * mmap.PAGESIZE, 1, state)
            cached += state.raw[0] & 1
        return cached / _PAGES_SAMPLED

    def read_only_what_is_asked(self) -> None:
        self._range.madvise(mmap.MADV_RANDOM)


class ReadAhead:
    """Tells the kernel which bytes the pipeline will soon gather, so that they come in one read.

    Page faults alone fetch either twice the bytes, or 4 kB at a time at five times the cost.
    TensorFlow has no operation that reads a range of a file, so threads beside the graph do this.
    """

    def __init__(self, files: MappedFiles, enough: float) -> None:
        """After `enough` spans the files are taken to be in memory."""
        files.read_only_what_is_asked()
        self._queue = tf.queue.FIFOQueue(2 * _READERS, tf.int64)
        arguments = (self._queue, files, enough / _READERS)
        threads = [
            threading.Thread(target=_serve, args=arguments, daemon=True) for _ in range(_READERS)
        ]
        for thread in threads:
            thread.start()
        self.stop = weakref.finalize(self, _stop, self._queue, threads)
        """Ends the threads, once they have caught up."""

    def ask_for(self, spans: tf.Tensor) -> tf.Operation:
        """Rows of first byte and end."""
        return self._queue.enqueue(spans)


def _serve(queue: tf.queue.FIFOQueue, files: MappedFiles, enough: float) -> None:
    with tf.device("CPU:0"):
        while len(spans := queue.dequeue().numpy()):
            enough -= len(spans)
            for first, end in spans.tolist() if enough >= 0 else ():
                for start in range(first - first % mmap.PAGESIZE, end, _BYTES_PER_REQUEST):
                    length = min(end - start, _BYTES_PER_REQUEST)
                    _libc.madvise(files.address + start, length, mmap.MADV_WILLNEED)


def _stop(queue: tf.queue.FIFOQueue, threads: list[threading.Thread]) -> None:
    """A thread left inside TensorFlow would abort the process as Python ends."""
    with tf.init_scope(), tf.device("CPU:0"):
        for _ in threads:
            queue.enqueue(tf.zeros([0, 2], tf.int64))
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join()
