"""ONNX Runtime and OpenVINO, both from one graph in ONNX's text syntax."""

import importlib
import os
import re
from functools import cache
from typing import Any

import numpy as np

from benchmarks.case import Array, Call, Entry
from benchmarks.peers import NotOfferedError, thread_count

HEADER = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>'


class Graph:
    """Nodes that compute `y` from named inputs and constants."""

    def __init__(self, nodes: str, inputs: dict[str, Array], /, **constants: Any) -> None:
        self.nodes, self.constants = nodes, constants
        self.feeds: dict[str, Array] = {}
        self.output, self.channels_last = "y", False
        for name, array in inputs.items():
            self._add_input(name, array)

    def _add_input(self, name: str, array: Array) -> None:
        """Feed an array as it lies in memory: both runtimes fold a Transpose into the node that follows."""
        if array.flags.c_contiguous:
            self.feeds[name] = array
            return
        order = np.argsort([-stride for stride in array.strides], kind="stable")
        self.feeds[f"{name}_stored"] = array.transpose(order)
        self.nodes = f"{name} = Transpose<perm={np.argsort(order).tolist()}>({name}_stored) {self.nodes}"
        if array.ndim > 2 and order[-1] == 1:
            self.nodes += f" y_stored = Transpose<perm={order.tolist()}>(y)"
            self.output, self.channels_last = "y_stored", True

    def _logical(self, output: Array) -> Array:
        return np.moveaxis(output, -1, 1) if self.channels_last else output

    def _model(self) -> bytes:
        onnx = importlib.import_module("onnx")
        model = onnx.parser.parse_model(f"{HEADER} benchmark () => () {{ {self.nodes} }}")
        for name, array in self.feeds.items():
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
        for name, value in self.constants.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        model.graph.output.add().name = self.output
        return bytes(model.SerializeToString())

    def onnxruntime(self) -> Call:
        """A prepared session with its inputs and output bound."""
        ort = importlib.import_module("onnxruntime")
        ort.disable_telemetry_events()
        settings = ort.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = thread_count(), 4
        try:
            session = ort.InferenceSession(self._model(), settings, providers=["CPUExecutionProvider"])
        except ort.capi.onnxruntime_pybind11_state.NotImplemented as error:
            raise NotOfferedError from error
        (output,) = session.run(None, self.feeds)
        binding = session.io_binding()
        for name, array in self.feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_ortvalue_output(self.output, ort.OrtValue.ortvalue_from_numpy(output))
        return Call(session.run_with_iobinding, binding).giving(lambda _: self._logical(output))

    def openvino(self, precision: str = "f32") -> Call:
        """One reused request that shares the inputs' memory."""
        if any(array.dtype == np.float64 for array in self.feeds.values()):
            raise NotOfferedError  # It would compute in float32.
        if "ONEDNN_MAX_CPU_ISA" in os.environ and re.search(
            "(Layer|Instance|Group)Normalization", self.nodes
        ):
            raise NotOfferedError  # Capped, it crashes the process on some widths.
        ov, core = _load_openvino()
        settings = {
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": thread_count(),
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # Pinning would bind the calling thread for everyone.
        }
        request = core.compile_model(core.read_model(self._model()), "CPU", settings).create_infer_request()
        for index, array in enumerate(self.feeds.values()):
            request.set_input_tensor(index, ov.Tensor(array, shared_memory=True))
        # The base class skips several microseconds of argument conversion in Python.
        call = Call(ov._pyopenvino.InferRequest.infer, request, {}, True, False)
        return call.giving(lambda _: self._logical(request.get_output_tensor().data))


@cache
def _load_openvino() -> tuple[Any, Any]:
    module = importlib.import_module("openvino")
    return module, module.Core()


def onnx(nodes: str, inputs: dict[str, Array], /, **constants: Any) -> list[Entry]:
    """Both runtimes' entries for one graph."""
    graph = Graph(nodes, inputs, **constants)
    return [Entry("onnxruntime", graph.onnxruntime), Entry("openvino", graph.openvino)]
