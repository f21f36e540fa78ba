"""ONNX Runtime sessions with telemetry disabled. No other module may import onnxruntime."""

import ctypes
import os
import threading
from typing import Any

from promptweir.screen.fork_safety import register_fork_handler

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library loads

import onnxruntime

onnxruntime.disable_telemetry_events()  # Windows has a second channel, which ignores the variable


def open_session(model: bytes | str, thread_count: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # it would cache an allocation plan for every input length
    options.add_session_config_entry("session.force_spinning_stop", "1")  # leave the cores idle between calls
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class SessionPool:
    """Sessions of one ONNX model by thread count, created on first use. Thread-safe and fork-safe."""

    def __init__(self, model: bytes, default_thread_count: int) -> None:
        self._model = model  # kept in memory, because the model directory can be replaced at run time
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()
        register_fork_handler(self)
        self.get_session(default_thread_count)  # an invalid model fails at load time

    def get_session(self, thread_count: int) -> Any:
        with self._lock:
            if thread_count not in self._sessions:
                self._sessions[thread_count] = open_session(self._model, thread_count)
            return self._sessions[thread_count]

    def reset_after_fork(self) -> None:
        """Leak the multithreaded sessions: their destructors would wait forever for the parent's threads."""
        self._lock = threading.Lock()
        for thread_count in self._sessions.keys() - {1}:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._sessions.pop(thread_count)))
