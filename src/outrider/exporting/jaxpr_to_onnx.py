"""Conversion of a traced JAX function to an ONNX graph, so that policies are implemented once.

The primitives of dense, convolutional, recurrent and attention layers are supported, and any other
raises `OutriderError`. Constant subexpressions are folded. Every integer dtype becomes int64, for
which runtimes implement all operators, and unsigned overflow is emulated with a bit mask.
"""

import itertools
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from onnx import NodeProto, helper, numpy_helper

from outrider.core.errors import OutriderError

type GraphValue = str | np.ndarray  # a node's output name, or a constant

OPSET = 18
_ELEMENTWISE_OPS = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "max", "min", "neg", "abs")},
    **{name: name.title() for name in ("sign", "floor", "sqrt", "exp", "log", "cos", "tanh")},
    **{"eq": "Equal", "lt": "Less", "gt": "Greater", "le": "LessOrEqual", "ge": "GreaterOrEqual"},
    **{name: name.title() for name in ("sin", "ceil", "erf", "pow")},
    "logistic": "Sigmoid",
}
_BITWISE_OPS = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}
_REDUCTION_OPS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
_OVERFLOWING_PRIMITIVES = ("add", "sub", "mul", "neg", "not", "convert_element_type")
_IDENTITY_PRIMITIVES = (
    "stop_gradient",
    "name",
    "copy",
    "copy_p",
    "device_put",
    "optimization_barrier",
)
_NESTED_JAXPR_KEYS = ("jaxpr", "call_jaxpr")


def get_graph_dtype(dtype: Any) -> np.dtype:
    return np.dtype({"b": bool, "f": np.float32}.get(np.dtype(dtype).kind, np.int64))


def to_onnx_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class OnnxGraphBuilder:
    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._output_names = (f"v{count}" for count in itertools.count())

    def add_traced_function(
        self, function: Callable[..., Any], examples: dict[str, Any], names: dict[str, str]
    ) -> list[str]:
        """Add the nodes of `function`, and return the names of its outputs.

        `function` takes one dictionary of arrays and is traced on `examples`. `names` maps each key
        of `examples` to the graph value that provides it.
        """
        traced = jax.make_jaxpr(function)(examples)
        inputs = [
            self.add_cast(names[key], get_graph_dtype(examples[key].dtype))
            for key in sorted(examples)
        ]
        return [self.add_node("Identity", value) for value in self._convert_jaxpr(traced, inputs)]

    def get_required_nodes(self, outputs: Sequence[str]) -> tuple[list[NodeProto], set[str]]:
        """Return the nodes that `outputs` depend on, and the names of all values that they read."""
        required_names, required_nodes = set(outputs), []
        for node in reversed(self._nodes):
            if node.output[0] in required_names:
                required_names.update(node.input)
                required_nodes.append(node)
        return required_nodes[::-1], required_names

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        self._nodes.append(
            helper.make_node(op_type, names, [next(self._output_names)], **attributes)
        )
        return str(self._nodes[-1].output[0])

    def add_cast(self, value: GraphValue, dtype: Any) -> str:
        return self.add_node("Cast", value, to=to_onnx_type(dtype))

    def add_float64_subtraction(self, value: GraphValue, constant: np.ndarray) -> str:
        subtrahend = self.add_node("Constant", value=numpy_helper.from_array(constant))
        return self.add_node("Sub", self.add_cast(value, np.float64), subtrahend)

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        return self.add_node(
            "Constant", value=numpy_helper.from_array(array.astype(get_graph_dtype(array.dtype)))
        )

    def _add_reshape(self, value: GraphValue, shape: Sequence[int]) -> str:
        return self.add_node("Reshape", value, np.array(shape, int), allowzero=1)

    def _convert_jaxpr(self, traced: Any, inputs: Sequence[GraphValue]) -> list[GraphValue]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        values: dict[Any, GraphValue] = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= zip(jaxpr.constvars, map(np.asarray, constants), strict=True)

        def read_atom(atom: Any) -> GraphValue:
            is_literal = isinstance(atom, core.Literal)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

        for equation in jaxpr.eqns:
            results = self._convert_equation(equation, [*map(read_atom, equation.invars)])
            values |= zip(equation.outvars, results, strict=True)
        return [*map(read_atom, jaxpr.outvars)]

    def _convert_equation(self, equation: Any, inputs: list[GraphValue]) -> list[GraphValue]:
        name, params = equation.primitive.name, equation.params
        output_avals = [var.aval for var in equation.outvars]
        if name == "scan":
            return self._convert_scan(params, inputs, output_avals)
        if nested_jaxpr := next((params[key] for key in _NESTED_JAXPR_KEYS if key in params), None):
            return self._convert_jaxpr(nested_jaxpr, inputs)
        if name in _IDENTITY_PRIMITIVES:
            return inputs
        if not any(output_aval.size for output_aval in output_avals):
            return [np.zeros(output_aval.shape, output_aval.dtype) for output_aval in output_avals]
        if not any(isinstance(value, str) for value in inputs):
            return _evaluate_equation(equation, inputs)
        if name in ("slice", "split", "dynamic_slice", "gather") and isinstance(inputs[0], str):
            shape = equation.invars[0].aval.shape
            flat_indices = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
            flat_input = self._add_reshape(inputs[0], [-1])
            if not any(isinstance(value, str) for value in inputs[1:]):
                gather_indices = _evaluate_equation(equation, [flat_indices, *inputs[1:]])
                return [
                    self.add_node("Gather", flat_input, indices)
                    if indices.size
                    else indices.astype(output_avals[0].dtype)
                    for indices in gather_indices
                ]
        value = self._convert_primitive(
            name, params, inputs, [var.aval for var in equation.invars], output_avals[0]
        )
        if output_avals[0].dtype.kind == "u" and name in _OVERFLOWING_PRIMITIVES:
            value = self.add_node("BitwiseAnd", value, np.iinfo(output_avals[0].dtype).max)
        return [value]

    def _convert_scan(
        self, params: dict[str, Any], inputs: list[GraphValue], output_avals: list[Any]
    ) -> list[GraphValue]:
        """Inline a scan of length 1. A policy scans over one time step or one batch of images."""
        if params["length"] != 1:
            raise OutriderError("Cannot export this policy to ONNX: it contains a loop.")
        body = params["jaxpr"]
        results = self._convert_jaxpr(
            body, [*map(self._reshape_like, inputs, body.in_avals, strict=True)]
        )
        return [*map(self._reshape_like, results, output_avals, strict=True)]

    def _reshape_like(self, value: GraphValue, aval: Any) -> GraphValue:
        if isinstance(value, str):
            return self._add_reshape(value, aval.shape)
        return value.reshape(aval.shape)

    def _convert_primitive(
        self,
        name: str,
        params: dict[str, Any],
        inputs: list[GraphValue],
        input_avals: list[Any],
        output_aval: Any,
    ) -> GraphValue:
        add_node = self.add_node
        match name:
            case _ if name in _ELEMENTWISE_OPS:
                return add_node(_ELEMENTWISE_OPS[name], *inputs)
            case _ if name in _BITWISE_OPS:
                return add_node(
                    "Bitwise" * (output_aval.dtype != bool) + _BITWISE_OPS[name], *inputs
                )
            case _ if name in _REDUCTION_OPS:
                return add_node(
                    _REDUCTION_OPS[name], inputs[0], np.array(params["axes"]), keepdims=0
                )
            case "reduce_or" | "reduce_and":
                op_type = "ReduceMax" if name == "reduce_or" else "ReduceMin"
                values, axes = self.add_cast(inputs[0], np.float32), np.array(params["axes"])
                if output_aval.dtype == bool:
                    return self.add_cast(add_node(op_type, values, axes, keepdims=0), bool)
            case "argmax" | "argmin":
                is_boolean = input_avals[0].dtype == bool
                values = self.add_cast(
                    inputs[0], np.float32 if is_boolean else get_graph_dtype(input_avals[0].dtype)
                )
                op_type = "ArgMax" if name == "argmax" else "ArgMin"
                return add_node(op_type, values, axis=params["axes"][0], keepdims=0)
            case "square":
                return add_node("Mul", inputs[0], inputs[0])
            case "integer_pow":
                return add_node("Pow", inputs[0], np.array(params["y"], output_aval.dtype))
            case "rsqrt":
                return add_node("Reciprocal", add_node("Sqrt", inputs[0]))
            case "log1p":
                return add_node("Log", add_node("Add", inputs[0], 1.0))
            case "expm1":
                return add_node("Sub", add_node("Exp", inputs[0]), 1.0)
            case "erfc":
                return add_node("Sub", 1.0, add_node("Erf", inputs[0]))
            case "ne":
                return add_node("Not", add_node("Equal", *inputs))
            case "rem":
                return add_node("Mod", *inputs, fmod=1)
            case "clamp":
                return add_node("Min", add_node("Max", inputs[1], inputs[0]), inputs[2])
            case "shift_right_logical" if not isinstance(inputs[1], str):
                return add_node("Div", inputs[0], 2 ** inputs[1].astype(np.int64))
            case "convert_element_type":
                return self.add_cast(inputs[0], get_graph_dtype(output_aval.dtype))
            case "select_n" if (
                not isinstance(inputs[0], str) and inputs[0].min() == inputs[0].max()
            ):
                return inputs[1 + int(inputs[0].max())]
            case "select_n" if input_avals[0].dtype == bool:
                return add_node("Where", inputs[0], inputs[2], inputs[1])
            case "reshape" | "squeeze" | "expand_dims":
                return self._add_reshape(inputs[0], output_aval.shape)
            case "transpose":
                return add_node("Transpose", inputs[0], perm=params["permutation"])
            case "concatenate":
                return add_node("Concat", *inputs, axis=params["dimension"])
            case "broadcast_in_dim":
                shape = np.ones(output_aval.ndim, int)
                shape[list(params["broadcast_dimensions"])] = input_avals[0].shape
                return add_node(
                    "Expand", self._add_reshape(inputs[0], list(shape)), np.array(output_aval.shape)
                )
            case "gather" if _is_row_gather(params, input_avals):
                # JAX clamps an index that is out of range, or fills the row. ONNX would fail.
                last_row = input_avals[0].shape[0] - 1
                indices = add_node("Clip", add_node("Gather", inputs[1], 0, axis=-1), 0, last_row)
                return self._add_reshape(add_node("Gather", inputs[0], indices), output_aval.shape)
            case "dot_general":
                return self._add_dot_general(params["dimension_numbers"], inputs, input_avals)
            case "conv_general_dilated" if _is_plain_convolution(params):
                return self._add_convolution(params, inputs)
            case "bitcast_convert_type" if _is_byte_packing(input_avals[0], output_aval):
                powers = 256 ** np.arange(4)
                if output_aval.dtype == np.uint32:
                    shifted_bytes = add_node("Mul", inputs[0], powers)
                    return add_node("ReduceSum", shifted_bytes, [-1], keepdims=0)
                shifted_words = add_node("Div", add_node("Unsqueeze", inputs[0], [-1]), powers)
                return add_node("BitwiseAnd", shifted_words, 255)
        raise OutriderError(f"Cannot export this policy to ONNX: unsupported primitive {name}.")

    def _add_dot_general(
        self, dimension_numbers: Any, inputs: list[GraphValue], input_avals: list[Any]
    ) -> str:
        (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
        left_rank, right_rank = (aval.ndim for aval in input_avals)
        if right_rank == 2 and dimension_numbers == (((left_rank - 1,), (0,)), ((), ())):
            return self.add_node("MatMul", *inputs)
        left = string.ascii_lowercase[:left_rank]
        right = list(string.ascii_lowercase[left_rank : left_rank + right_rank])
        axis_pairs = zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True)
        for left_axis, right_axis in axis_pairs:
            right[right_axis] = left[left_axis]
        output = [left[axis] for axis in left_batch]
        output += [label for label in (*left, *right) if (label in left) != (label in right)]
        equation = f"{left},{''.join(right)}->{''.join(output)}"
        return self.add_node("Einsum", *inputs, equation=equation)

    def _add_convolution(self, params: dict[str, Any], inputs: list[GraphValue]) -> str:
        """Each of JAX's layouts is the permutation to ONNX's: batch, channel, spatial axes."""
        image_layout, weight_layout, output_layout = params["dimension_numbers"]
        convolved = self.add_node(
            "Conv",
            self.add_node("Transpose", inputs[0], perm=image_layout),
            self.add_node("Transpose", inputs[1], perm=weight_layout),
            strides=params["window_strides"],
            pads=np.transpose(params["padding"]).ravel().tolist(),
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        return self.add_node("Transpose", convolved, perm=np.argsort(output_layout).tolist())


def _is_row_gather(params: dict[str, Any], input_avals: list[Any]) -> bool:
    """Return whether a gather is `table[indices[..., 0]]`. Whole axes ignore their start index."""
    table, indices = input_avals
    axes, index_rank = params["dimension_numbers"], indices.ndim - 1
    return bool(
        axes.start_index_map[:1] == (0,)
        and not axes.operand_batching_dims
        and params["slice_sizes"] == (1, *table.shape[1:])
        and all(axis >= index_rank for axis in axes.offset_dims)
    )


def _is_byte_packing(input_aval: Any, output_aval: Any) -> bool:
    return {input_aval.dtype.name, output_aval.dtype.name} == {"uint8", "uint32"}


def _is_plain_convolution(params: dict[str, Any]) -> bool:
    """Return False for a transposed convolution, and one with batch groups or cropping."""
    has_cropping = np.min(params["padding"]) < 0
    return max(*params["lhs_dilation"], params["batch_group_count"]) == 1 and not has_cropping


def _evaluate_equation(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    result = equation.primitive.bind(*inputs, **equation.params)
    return [*map(np.asarray, result if equation.primitive.multiple_results else [result])]
