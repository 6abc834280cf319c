"""What ONNX specifies for an operator: the form of its nodes, and its function body."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TypeProto, defs

from onnx2gpu.importer.text import NATIVE_ERRORS, one_line, text
from onnx2gpu_runtime.errors import ModelError

MEMORY_HINT = "consumed_inputs"
"""An attribute of many operators before opset 6."""
_NEWEST_CONCEIVABLE_OPSET = 1 << 30


@dataclass(frozen=True)
class Schema:
    """The parts of an `OpSchema` that every node needs. Each access to the original copies it."""

    original: defs.OpSchema
    attribute_kinds: dict[str, int]
    required_attributes: frozenset[str]
    required_inputs: tuple[int, ...]
    variadic_from: int | None

    def defaults(self) -> dict[str, AttributeProto]:
        values = {name: item.default_value for name, item in self.original.attributes.items()}
        return {name: value for name, value in values.items() if value.type}


def domain_name(domain: str | bytes) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def operator_name(node: NodeProto) -> str:
    domain = domain_name(node.domain)
    return f"{domain}.{text(node.op_type)}" if domain else text(node.op_type)


def node_name(node: NodeProto) -> str:
    return text(node.name or next(filter(None, node.output), ""))


def described(node: NodeProto) -> str:
    return f"{one_line(operator_name(node))} node {node_name(node)!r}"


def opset_versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(item.domain): item.version for item in imports}


def find_schema(node: NodeProto, opset: int) -> Schema | None:
    return schema_named(text(node.op_type), domain_name(node.domain), opset)


@lru_cache(maxsize=4096)
def schema_named(operator: str, domain: str, opset: int) -> Schema | None:
    if not 0 < opset < _NEWEST_CONCEIVABLE_OPSET or not defs.has(operator, opset, domain):
        return None
    schema = defs.get_schema(operator, opset, domain)
    option = defs.OpSchema.FormalParameterOption
    options = [parameter.option for parameter in schema.inputs]
    return Schema(
        schema,
        {name: int(item.type) for name, item in schema.attributes.items()},  # type: ignore[call-overload]
        frozenset(name for name, item in schema.attributes.items() if item.required)
        - {MEMORY_HINT},
        tuple(index for index, item in enumerate(options) if item == option.Single),
        options.index(option.Variadic) if option.Variadic in options else None,
    )


def check_node(node: NodeProto, schema: Schema, opset: int) -> None:
    if problem := _operand_problem(node, schema) or _attribute_problem(node, schema):
        raise ModelError(f"{described(node)} (opset {opset}) {problem}")


def _operand_problem(node: NodeProto, schema: Schema) -> str | None:
    for what, count, least, most in (
        ("inputs", len(node.input), schema.original.min_input, schema.original.max_input),
        ("outputs", len(node.output), schema.original.min_output, schema.original.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            return f"has {count} {what}, but must have {bound}"
    variadic = () if schema.variadic_from is None else range(schema.variadic_from, len(node.input))
    for index in (*schema.required_inputs, *variadic):
        if index >= len(node.input) or not node.input[index]:
            return f"leaves out input {index}, which is required"
    return None


def _attribute_problem(node: NodeProto, schema: Schema) -> str | None:
    for attribute in node.attribute:
        expected = schema.attribute_kinds.get(attribute.name)
        if expected is None:
            return f"has the unknown attribute {text(attribute.name)!r}"
        if attribute.type != expected:
            given, wanted = map(AttributeProto.AttributeType.Name, (attribute.type, expected))
            return f"has the attribute {attribute.name!r} as {given}, but it must be {wanted}"
    if missing := schema.required_attributes - {item.name for item in node.attribute}:
        return f"lacks the required attribute {min(missing)!r}"
    return None


def standard_function(
    node: NodeProto, schema: Schema, opset: int, input_types: Callable[[], list[TypeProto]]
) -> FunctionProto | None:
    """Return ONNX's definition of a node by simpler ones, if it has one for these inputs."""
    original = schema.original
    fixed = original.function_opset_versions  # type: ignore[attr-defined]
    dependent = original.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not fixed and not dependent:
        return None
    # A body may be written in a later opset than the model's. Its nodes then carry that opset.
    versions = sorted(fixed + dependent)
    version = max((item for item in versions if item <= opset), default=versions[0])
    types = [] if version in fixed else [item.SerializeToString() for item in input_types()]
    try:
        if version in fixed:
            body = original.get_function_with_opset_version(version)  # type: ignore[attr-defined]
        else:
            build = original.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
            body = build(version, node.SerializeToString(), types)
    except NATIVE_ERRORS:
        return None
    return FunctionProto.FromString(body) if body else None
