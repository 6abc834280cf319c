"""What attributes and types alone rule out is refused on opening, and little else is."""

import pickle
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnx2gpu
from onnx2gpu import ModelError, UnsupportedError
from onnx2gpu.codegen.scalar_text import call
from onnx2gpu.conversion import load_model
from onnx2gpu.graph.dtypes import FLOAT64
from onnx2gpu.graph.scalars import NOT_IN_FLOAT64
from onnx2gpu.importer.operators import activations
from onnx2gpu.importer.reader import read_onnx
from onnx2gpu.model.binfile import model_bytes
from tests.oracle import Example, check, const, node, normal, uniform
from tests.text_models import compare, floats, parse

X = node("Relu", normal("n", 4, "h", "w"))
"""Not an input itself, so that its type has to be followed."""
W = const(normal(4, 4, 3, 3))
CODES = uniform(0, 9, "n", 4, 5, 5, dtype=np.uint8)
DOUBLES = node("Cast", X, to=11)
GROUPS = {"num_heads": 4, "kv_num_heads": 2}


def contrib(operator, input_count, **attributes):
    return node(f"com.microsoft.{operator}", *[X] * input_count, **attributes)


def model_of(*results):
    example = Example(*results)
    example.declare_outputs([np.float32(0)] * len(example.model.graph.output))
    return example.model


INVALID = {
    "mode is 'odd'": node("Resize", X, None, [1.0, 1.0, 2.0, 2.0], mode="odd"),
    "'mirror'": node("Pad", X, [0] * 8, mode="mirror"),
    "strides must be": node("Conv", X, W, strides=[0, 1]),
    "pads must be": node("MaxPool", X, kernel_shape=[2, 2], pads=[1, 1]),
    "auto_pad is": node("ConvInteger", CODES, CODES, auto_pad="odd"),
    "activation is": node("com.microsoft.FusedConv", X, W, activation="odd"),
    "an activation is": node("RNN", X, X, X, hidden_size=2, activations=["odd"]),
    "malformed": node("Einsum", X, equation="a+b"),
    "repeat": node("Transpose", X, perm=[0, 0, 1, 2]),
    "float32 and int64 do not match": node("Add", X, node("Shape", X)),
    "not defined for int32": node("Sqrt", node("Cast", X, to=6)),
    "cannot be float32": node("Gather", X, X),
    "convolve booleans": node("com.microsoft.FusedConv", node("IsNaN", X), node("IsNaN", W)),
    "at most 2": node("com.microsoft.FastGelu", X, X, X),
    "needs k_scale": contrib("GroupQueryAttention", 7, **GROUPS, k_quant_type="PER_TENSOR"),
    "needs cos_cache": contrib("GroupQueryAttention", 7, **GROUPS, do_rotary=1),
    "activation_type is": contrib("MoE", 5, activation_type="odd"),
    "needs decay": contrib("LinearAttention", 3, q_num_heads=2, kv_num_heads=2),
    "leaves out input 1": node("com.microsoft.BiasAdd", X, None, X),
    "required attribute 'groups'": node("com.microsoft.GroupNorm", X, X, X, activation=0),
    "'alpha' in the wrong type": node("com.microsoft.QuickGelu", X, alpha="odd"),
}
UNSUPPORTED = {
    "2, 4 or 8 bits": node(
        "com.microsoft.MatMulNBits", X, CODES, X, K=4, N=4, block_size=16, bits=3
    ),
    "do_rotary": node("com.microsoft.Attention", X, X, X, num_heads=2, do_rotary=1),
    "sliding_window_cache": contrib("GroupQueryAttention", 7, **GROUPS, sliding_window_cache=1),
    "is_packed_batching": contrib("RotaryEmbedding", 4, is_packed_batching=1),
    "use_sparse_mixer": contrib("MoE", 5, use_sparse_mixer=1),
    "normalize_routing_weights": contrib("QMoE", 7),
    "transB=0": contrib("MatMulBnb4", 3, K=4, N=4, block_size=16, quant_type=0, transB=0),
    "training mode": node("Dropout", X, 0.5, const(np.True_)),
    "no sin of float64": node("Sin", DOUBLES),
    "no erf of float64": node("Gelu", DOUBLES),
    "no pow of float64": node("Pow", DOUBLES, const(np.float64(2.5))),
    "but not in inputs": node("Cast", np.zeros(2, ml_dtypes.int4), to=1),
}


@pytest.mark.parametrize("cause", INVALID | UNSUPPORTED)
def test_refused_on_opening(cause, tmp_path):
    error, model = (
        ModelError if cause in INVALID else UnsupportedError,
        (INVALID | UNSUPPORTED)[cause],
    )
    with pytest.raises(error, match=cause):
        onnx2gpu.convert(model_of(model), tmp_path / "model.bin")
    with pytest.raises(error, match=cause) as caught:
        onnx2gpu.Session(model_of(model))
    assert type(pickle.loads(pickle.dumps(caught.value))) is error


def test_one_message_lists_options_and_operators():
    results = UNSUPPORTED["do_rotary"], UNSUPPORTED["no sin of float64"], node("local.Odd", X)
    with pytest.raises(UnsupportedError, match=r"local.Odd .*do_rotary .*sin of float64 \(at"):
        read_onnx(model_of(*results))


def test_a_branch_is_checked():
    text = """main (bool c, float[2] x) => (float[2] y) {
        y = If (c) <then_branch = a () => (float[2] u) { u = Gelu <approximate = "odd"> (x) },
                    else_branch = b () => (float[2] v) { v = Identity (x) }>
    }"""
    with pytest.raises(ModelError, match=r"node 'u' \(Gelu\): approximate"):
        read_onnx(parse(text))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        (
            "y = Loop (n, c, x) <body = b (int64 i, bool d) => (bool e, float[2] z)",
            "2 inputs, not 3",
        ),
        ("y = Loop (n, c) <body = b (int64 i, bool d) => (bool e)", "1 outputs, but needs 2"),
        ("y = Scan (x) <num_scan_inputs = 2, body = b (float d) => (float e)", "is 2, with 1"),
    ],
)
def test_a_body_must_fit_its_node(nodes, cause):
    body = "{ e = Identity (d) z = Identity (x) }"
    with pytest.raises(ModelError, match=cause):
        read_onnx(parse(f"main (int64 n, bool c, float[2] x) => (float[] y) {{ {nodes} {body}> }}"))


def test_a_bug_in_an_operator_is_not_taken_for_a_refusal(monkeypatch):
    session = onnx2gpu.Session(model_of(node("Relu", normal(2))))
    monkeypatch.setattr(activations, "maximum", lambda x, _: x.misspelt)
    with pytest.raises(AttributeError, match="misspelt"):
        session.run(None, {session.get_inputs()[0].name: floats(2)})


def test_float64_that_the_host_computes_or_the_device_has():
    x, fixed = normal(3, dtype=np.float64), node("Sin", const(np.float64([1, 2, 3])))
    length = node("Cos", node("Cast", node("Shape", x), to=11))
    square = node("Pow", x, node("CastLike", 2, x))
    check(node("Add", x, fixed), node("Mul", x, length), square, node("Tanh", x), opset=21)


@pytest.mark.parametrize("function", sorted(NOT_IN_FLOAT64))
def test_shaders_do_lack_those_functions_of_float64(function):
    with pytest.raises(UnsupportedError):
        call(function, FLOAT64, FLOAT64, ["x"])


def rewritten(model, **changes):
    """A model.bin whose one node is changed, as another release might have written it."""
    loaded = load_model(model)
    body = replace(loaded.body, nodes=(replace(*loaded.body.nodes, **changes),))
    return model_bytes(replace(loaded, body=body))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attributes": {"approximate": "odd"}}, "approximate is 'odd'"),
        ({"attributes": {"approximate": 1}}, "wrong type"),
        ({"attributes": {"new": 1}}, "Gelu with the attribute new"),
        ({"operator": "Newer"}, "not supported: Newer"),
        ({"operator": "SequenceAt"}, "at least 2"),
        ({"operator": "If"}, "required attribute 'then_branch'"),
    ],
)
def test_a_model_bin_is_checked(changes, cause):
    with pytest.raises(onnx2gpu.Error, match=cause):
        onnx2gpu.Session(rewritten(model_of(node("Gelu", normal(2))), **changes))


def test_checking_a_model_bin_does_not_import_onnx(tmp_path):
    path = onnx2gpu.convert(model_of(node("Conv", X, W)), tmp_path / "a.bin")
    script = (
        "import sys; sys.modules.update(onnx=None);import onnx2gpu; onnx2gpu.convert(*sys.argv[1:])"
    )
    subprocess.run([sys.executable, "-c", script, path, tmp_path / "b.bin"], check=True)
    assert path.read_bytes() == (tmp_path / "b.bin").read_bytes()


def test_a_sequence_is_no_tensor():
    model = parse("main (seq(float[2]) s) => (float[2] y) { y = Relu (s) }")
    with pytest.raises(ModelError, match="'s' is a sequence"):
        onnx2gpu.Session(model).run(None, {"s": [floats(2)]})


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.FastGelu (x)",
        "y = LayerNormalization <stash_type = 0> (x, scale)",
        "y = LayerNormalization <stash_type = 99, note = 1> (x, scale)",
        "y = Relu <__note = 1> (x)",
    ],
)
def test_what_onnx_runtime_lets_pass(nodes):
    model = parse(f"main (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}", scale=floats(3))
    compare(model, {"x": floats(2, 3)})


def test_the_last_of_two_initializers_with_one_name_counts():
    model = parse("main (float[3] x) => (float[3] y) { y = Add (x, w) }", w=floats(3))
    model.graph.initializer.append(numpy_helper.from_array(floats(3, seed=1), "w"))
    compare(model, {"x": floats(3)})


def test_the_standard_domain_need_not_be_imported():
    model = parse("main (float[2, 3] x) => (float[2, 3] y) { y = Softmax <axis = 0> (x) }")
    model.opset_import[0].CopyFrom(helper.make_opsetid("com.microsoft", 1))
    compare(model, {"x": floats(2, 3)})
