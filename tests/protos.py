"""Small ONNX models for the tests of the reader and of the model file."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
from onnx import TensorProto, defs, helper, numpy_helper
from onnx.helper import make_node

FLOAT = TensorProto.FLOAT
_BASIC = "Add Cast Conv ConstantOfShape Identity If LeakyRelu Loop Mul Relu Softplus Tanh"


def basic_lookup(name, opset):
    """Stands in for the registry, so that what gets inlined does not change as it grows."""
    if name not in _BASIC.split():
        return None
    return SimpleNamespace(attributes=frozenset(defs.get_schema(name).attributes) - {"group"})


def value(name, element=FLOAT, shape=(2,)):
    return helper.make_tensor_value_info(name, element, shape)


def graph(nodes, inputs=("x",), outputs=("y",), constants=None, **more):
    def values(items):
        return [value(item) if isinstance(item, str) else item for item in items]

    tensors = [
        item if isinstance(item, TensorProto) else numpy_helper.from_array(item, name)
        for name, item in (constants or {}).items()
    ]
    return helper.make_graph(nodes, "graph", values(inputs), values(outputs), tensors, **more)


def imports(opset=21):
    return [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]


def model(*args, opset=21, functions=(), **kwargs):
    main = graph(*args, **kwargs)
    return helper.make_model(main, opset_imports=imports(opset), functions=functions, ir_version=10)


def function(name, nodes, inputs=("a",), outputs=("b",), opset=21, **more):
    return helper.make_function("local", name, inputs, outputs, nodes, imports(opset), **more)


def call(function_name, inputs=("x",), outputs=("y",), **attributes):
    return make_node(function_name, inputs, outputs, domain="local", **attributes)


def leaky_function():
    node = make_node("LeakyRelu", ["a"], ["b"])
    node.attribute.add(name="alpha", ref_attr_name="slope", type=1)
    return function("Leaky", [node], attribute_protos=[helper.make_attribute("slope", 0.25)])


def sparse(name, indices, shape):
    values = numpy_helper.from_array(np.float32([5, 7]), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), shape)


def varied_model():
    """Uses most of what the reader handles."""
    then = graph([make_node("Add", ["t", "sparse"], ["r"])], [], ["r"])
    other = graph([make_node("Gelu", ["t"], ["r"]), make_node("Mish", ["t"], ["s"])], [], ["s"])
    nodes = [
        make_node("Constant", [], ["c"], value_floats=[1.0, 2.0]),
        make_node("Conv", ["image", "w"], ["features"], pads=[1, 1, 1, 1], auto_pad="NOTSET"),
        make_node("Cast", ["nibbles"], ["wide"], to=FLOAT),
        make_node("CastLike", ["wide", "features"], ["like"]),
        make_node("Add", ["c", "like"], ["sum"]),
        call("Leaky", ["sum"], ["t"], slope=0.5),
        make_node("If", ["flag"], ["y"], then_branch=then, else_branch=other),
    ]
    return model(
        nodes,
        [value("image", shape=("n", 3, -1, 8)), value("flag", TensorProto.BOOL, ())],
        ["y", value("features", shape=None)],
        {"w": np.ones((40, 3, 3, 3), np.float32), "nibbles": np.array([1, -2], ml_dtypes.int4)},
        sparse_initializer=[sparse("sparse", [0, 1], [2])],
        functions=[leaky_function()],
    )
