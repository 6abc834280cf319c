"""Sessions of the real ONNX Runtime on the provider, and where their nodes went."""

import numpy as np
from onnx import numpy_helper
from onnx.parser import parse_model

from onnx2gpu import provider
from tests.oracle import assert_close, onnx_runtime, onnxruntime

VULKAN, CPU = "VulkanExecutionProvider", "CPUExecutionProvider"
errors = onnxruntime.capi.onnxruntime_pybind11_state


def model(text, **weights):
    opsets = '"" : 21, "ai.onnx.ml" : 3, "com.microsoft" : 1, "local" : 1'
    proto = parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return proto


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def session(proto, alone=False, optimise=True, parallel=False, **options):
    """If `alone`, opening fails unless the provider takes every node."""
    provider.register()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(alone)))
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if parallel:
        settings.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    content = proto if isinstance(proto, bytes | str) else proto.SerializeToString()
    return onnxruntime.InferenceSession(content, settings, [(VULKAN, options)])


def parts(opened):
    """The operators of each part that the provider took, according to ONNX Runtime."""
    ours = [x for x in opened.get_provider_graph_assignment_info() if x.ep_name == VULKAN]
    return sorted(sorted(node.op_type for node in part.get_nodes()) for part in ours)


def check(proto, *feeds, **options):
    """Compare with the CPU provider, and return the parts."""
    opened = session(proto, **options)
    for feed in feeds:
        for got, want in zip(opened.run(None, feed), onnx_runtime(proto, feed), strict=True):
            if isinstance(want, np.ndarray):
                assert_close(got, want)
            else:
                np.testing.assert_equal(got, want)
    return parts(opened)
