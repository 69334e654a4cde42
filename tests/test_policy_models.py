"""The built-in policy models, and the interfaces that extensions implement."""

import inspect
import typing

import jax
import numpy as np
import pytest
import support
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import outrider
from outrider import parts
from outrider.core import learner_interfaces
from outrider.networks.table_policy import TablePolicyModel, hash_observation

INTERFACES = [
    parts.Agent,
    parts.Measure,
    parts.OffPolicyLearner,
    parts.OnPolicyLearner,
    parts.PolicyModel,
]


def test_table_policy_looks_up_known_states_and_is_uniform_elsewhere():
    state_hashes = np.zeros(4, np.uint32)
    state_hashes[:2] = hash_observation({"observation": np.int32([7, 3])})
    probabilities = np.array([[0.25, 0.75], [1, 0]])
    model = TablePolicyModel.from_probabilities(support.make_spec(), state_hashes, probabilities)
    mask = np.int8([[1, 1], [1, 1], [1, 1], [1, 0]])
    distribution = model.compute_distribution(
        {"observation": np.int32([3, 7, 5, 7]), "@mask": mask}
    )
    expected = [[1, 0], [0.25, 0.75], [0.5, 0.5], [1, 0]]
    assert_allclose(np.exp(distribution.log_probabilities[:, 0]), expected, atol=1e-6)


@pytest.mark.parametrize("use_dueling", [True, False])
def test_distributional_policy_is_greedy_in_task_q_values(use_dueling, tmp_path):
    learner, rng = (
        parts.DQN(width=8, atoms=parts.Atoms(5), use_dueling=use_dueling),
        np.random.default_rng(0),
    )
    context = support.make_init_context(1)._replace(
        spec=support.make_spec(actions=spaces.Discrete(3))
    )
    state = jax.tree.map(
        lambda x: rng.normal(size=x.shape).astype(x.dtype), learner.init(context, 2)
    )
    observation = {"observation": np.arange(16, dtype=np.int32)}
    q_values = learner._compute_q_outputs(state, state.online_params, observation).q_values
    outrider.Policy(learner.get_policy_model(state), greedy=True).save(tmp_path / "policy")
    actions = [*map(outrider.load(tmp_path / "policy"), range(16))]
    assert_array_equal(actions, q_values[:, 0].argmax(-1))
    assert len(set(actions)) > 1


def get_public_methods(interface):
    return {
        name: method
        for name, method in inspect.getmembers(interface, inspect.isroutine)
        if not name.startswith("_")
    }


@pytest.mark.parametrize("interface", INTERFACES)
def test_overrides_use_parameter_names_of_interface(interface):
    subclasses = interface.__subclasses__()
    for subclass in subclasses:
        subclasses += subclass.__subclasses__()
        for name, method in get_public_methods(interface).items():
            expected = [*inspect.signature(method).parameters]
            actual = [*inspect.signature(getattr(subclass, name)).parameters]
            if subclass.__module__.startswith("outrider."):
                assert actual[: len(expected)] == expected, (subclass, name)


def test_parts_exports_every_type_in_interface_signatures():
    pending = [method for x in INTERFACES for method in get_public_methods(x).values()]
    pending = [hint for method in pending for hint in typing.get_type_hints(method).values()]
    found = set()
    while pending:
        pending += typing.get_args(hint := pending.pop())
        if isinstance(hint, type) and hint.__module__.startswith("outrider.") and hint not in found:
            found.add(hint)
            pending += typing.get_type_hints(hint).values()
    assert learner_interfaces.ReplayBatch in found
    assert {record.__name__ for record in found} <= set(parts.__all__)
