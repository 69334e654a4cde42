"""Export of a policy to an ONNX model that maps raw observations to valid actions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from outrider.core.interfaces import replace_spec
from outrider.core.spaces import FRAME_STACK_SUFFIX, ArraySpec, unflatten_paths
from outrider.core.types import ACTION_MASK_KEY
from outrider.evaluation.policy import Policy, PolicyState
from outrider.exporting.jaxpr_to_onnx import OPSET, OnnxGraphBuilder, to_onnx_type
from outrider.storage import files
from outrider.storage.policy_models import get_input_spec

_IR_VERSION = 8  # the lowest that supports OPSET, so that older runtimes load the model
_UNBATCHED_PREFIX = "one "  # prefix of the Scan body's inputs, which hold one batch row


def write_onnx_policy(policy: Policy, output_path: Path) -> None:
    """Trace `Policy.step` for one episode, and map it over the batch axis with ONNX's Scan.

    The model has the observation inputs, and those other inputs that its outputs depend on. A
    text field's input is its tokens.
    """
    # Origins are subtracted in float64, before the traced graph, which computes in float32.
    spec = policy.policy_model.spec
    origins = {_get_tensor_name("observation", f): f.origin for f in spec.observations}
    fields = tuple(replace(f, origin=(0.0,) * len(f.origin)) for f in spec.observations)
    spec = replace(spec, observations=fields)
    policy = Policy(replace_spec(policy.policy_model, spec), policy.greedy)
    initial_state = policy.start([0])
    observation_fields = {
        _get_tensor_name("observation", f): f
        for f in get_input_spec(policy.policy_model).policy_fields
    }
    frame_stack_fields = {
        _get_tensor_name("frames", f): f.name for f in spec.observations if f.raw_shape
    }
    carry = {name: initial_state.frame_stacks[field] for name, field in frame_stack_fields.items()}
    carry |= {"memory": initial_state.hidden_state} if initial_state.hidden_state.size else {}
    inputs = {name: np.zeros((1, *f.env_shape), f.dtype) for name, f in observation_fields.items()}
    inputs |= {"step": np.zeros(1, np.int64), "seed": np.zeros(1, np.int64), **carry}
    inputs["reward"] = np.zeros(1, np.float32)
    if (mask := spec.get_extra_field(ACTION_MASK_KEY)) and mask.mask_source != "observation":
        inputs["action_mask"] = np.zeros((1, *mask.shape), np.int8)
    outputs = {
        _get_tensor_name("action", f): np.zeros((1, *f.shape), f.dtype) for f in spec.actions
    }
    outputs |= {f"next_{name}": value for name, value in carry.items()}

    def step(tensors: dict[str, Any]) -> list[Any]:
        state = PolicyState(
            tensors.get("memory", initial_state.hidden_state),
            tensors["seed"].astype(np.uint32),
            tensors["step"].astype(np.uint32),
            {field: tensors[name] for name, field in frame_stack_fields.items()},
        )
        observation = unflatten_paths(
            [(field.path, tensors[name]) for name, field in observation_fields.items()]
        )
        state, action = policy.step(state, observation, tensors["reward"], tensors)
        next_carry = {name: state.frame_stacks[field] for name, field in frame_stack_fields.items()}
        next_carry["memory"] = state.hidden_state
        return [*(f.get_value(action) for f in spec.actions), *(next_carry[name] for name in carry)]

    builder = OnnxGraphBuilder()
    input_names = {
        name: builder.add_node("Unsqueeze", _UNBATCHED_PREFIX + name, [0]) for name in inputs
    }
    examples = dict(inputs)
    for name, origin in origins.items():
        if origin:
            input_names[name] = builder.add_float64_subtraction(
                input_names[name], np.reshape(origin, observation_fields[name].shape)
            )
            examples[name] = np.float32(inputs[name])
    results = zip(
        builder.add_traced_function(step, examples, input_names), outputs.values(), strict=True
    )
    output_names = [
        builder.add_node("Squeeze", builder.add_cast(value, template.dtype), [0])
        for value, template in results
    ]
    nodes, required_names = builder.get_required_nodes(output_names)
    required_inputs = {
        name: x
        for name, x in inputs.items()
        if _UNBATCHED_PREFIX + name in required_names or name in observation_fields
    }
    body = helper.make_graph(
        nodes,
        "step",
        _make_value_infos({_UNBATCHED_PREFIX + name: x for name, x in required_inputs.items()}),
        _make_value_infos(dict(zip(output_names, outputs.values(), strict=True))),
    )
    scan = helper.make_node(
        "Scan",
        list(required_inputs),
        list(outputs),
        body=body,
        num_scan_inputs=len(required_inputs),
    )
    policy_graph = helper.make_graph(
        [scan],
        "policy",
        _make_value_infos(required_inputs, "batch"),
        _make_value_infos(outputs, "batch"),
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(
        policy_graph, producer_name="outrider", opset_imports=opsets, ir_version=_IR_VERSION
    )
    onnx.checker.check_model(model)
    with files.write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def _get_tensor_name(prefix: str, field: ArraySpec) -> str:
    return f"{prefix}/{field.name.removesuffix(FRAME_STACK_SUFFIX)}" if field.path else prefix


def _make_value_infos(arrays: dict[str, Any], *batch_axes: str) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, to_onnx_type(x.dtype), [*batch_axes, *x.shape[1:]])
        for name, x in arrays.items()
    ]
