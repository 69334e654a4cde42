"""The description of a policy model in a file's header, from which its arrays are read.

An id is part of the stored format, and never changes. User code has no id. Its name is stored
but never resolved, so a file cannot name code to run.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import equinox as eqx
import jax

from outrider.core.errors import OutriderError, make_unknown_name_error
from outrider.core.interfaces import PolicyModel
from outrider.core.pytrees import have_same_shapes
from outrider.core.spaces import EnvironmentSpec
from outrider.networks.distributional_policy import DistributionalPolicyModel
from outrider.networks.policy_model import NetworkPolicyModel
from outrider.networks.table_policy import TablePolicyModel
from outrider.networks.user_networks import UserCode
from outrider.storage.checkpoint import CheckpointReader

# The argument `model`: a `PolicyModel` subclass, a learner's `encoder` or `torso`, or several.
type UserModel = Callable[..., Any] | Sequence[Callable[..., Any]]

POLICY_MODEL_CLASSES: dict[str, type[PolicyModel]] = {
    "network": NetworkPolicyModel,
    "table": TablePolicyModel,
    "distributional_q": DistributionalPolicyModel,
}
_ID_BY_CLASS = {model_class: name for name, model_class in POLICY_MODEL_CLASSES.items()}
_USER_ID = "user"
_USER_CODE_KEY = "user_code"  # the only key of the dictionary that replaces a `UserCode`


def parse_user_models(user_models: Iterable[UserModel | None]) -> list[Any]:
    """Flatten `user_models`, and raise `OutriderError` unless every item is callable."""
    user_code = []
    for model in user_models:
        if isinstance(model, tuple | list):
            user_code += parse_user_models(model)
        elif callable(model) and not (
            isinstance(model, type) and not issubclass(model, eqx.Module)
        ):
            user_code.append(model)
        elif model is not None:
            raise OutriderError(
                "model must be a subclass of PolicyModel, or a learner's encoder or torso, not "
                f"{model!r:.80}."
            )
    return user_code


def get_user_code(policy_model: PolicyModel) -> list[Any]:
    """Return the classes and modules that `read_policy_model` needs to read `policy_model`."""
    values = jax.tree.leaves(policy_model.get_config())
    return [type(policy_model), *(x.value for x in values if isinstance(x, UserCode))]


def get_input_spec(policy_model: PolicyModel) -> EnvironmentSpec:
    """Return the model's spec without the extras, and without the text that the model ignores."""
    spec = replace(policy_model.spec, extras=())
    if (
        isinstance(policy_model, NetworkPolicyModel | DistributionalPolicyModel)
        and not policy_model.config.torso_config.text_size
    ):
        return replace(spec, texts=())
    return spec


def describe_policy_model(policy_model: PolicyModel) -> dict[str, Any]:
    model_class, config = type(policy_model), _serialize_config(policy_model)
    if model_class in _ID_BY_CLASS:
        return {"type": _ID_BY_CLASS[model_class], "config": config}
    return {"type": _USER_ID, "class_name": model_class.__name__, "config": config}


def read_policy_model(
    reader: CheckpointReader,
    spec: EnvironmentSpec,
    description: dict[str, Any],
    user_code: Sequence[Any] = (),
) -> PolicyModel:
    """Read the model that `description` describes. Its user code must be in `user_code`."""
    model_class = _get_model_class(description, user_code)
    config = _deserialize_config(description["config"], user_code)
    return reader.read_like(model_class.make_template(spec, config))


def check_policy_model(policy_model: Any) -> None:
    """Raise `OutriderError` unless a saved `policy_model` could be read back."""
    model_class = type(policy_model)
    if model_class in _ID_BY_CLASS:
        return
    name = model_class.__name__
    if not isinstance(policy_model, PolicyModel):
        raise OutriderError(f"get_policy_model must return a PolicyModel, not a {name}.")
    try:
        config = json.loads(json.dumps(_serialize_config(policy_model)))
    except TypeError as error:
        raise OutriderError(f"{name}.get_config must return JSON data: {error}.") from None
    config = _deserialize_config(config, get_user_code(policy_model))
    if not have_same_shapes(policy_model.make_template(policy_model.spec, config), policy_model):
        raise OutriderError(
            f"{name}.make_template(spec, {config}) does not have the model's static fields, array "
            "shapes and dtypes, so a saved policy could not be loaded. Return everything that "
            "determines them from get_config."
        )


def _serialize_config(policy_model: PolicyModel) -> Any:
    return jax.tree.map(
        lambda x: {_USER_CODE_KEY: x.name} if isinstance(x, UserCode) else x,
        policy_model.get_config(),
    )


def _deserialize_config(config: Any, user_code: Sequence[Any]) -> Any:
    if not isinstance(config, dict):
        return config
    if config.keys() != {_USER_CODE_KEY}:
        return {key: _deserialize_config(value, user_code) for key, value in config.items()}
    name = config[_USER_CODE_KEY]
    for candidate in map(UserCode, user_code):
        if candidate.name == name:
            return candidate
    raise OutriderError(
        f"This policy's network contains {name}, which is user code and is not stored. Pass the "
        "learner's encoder or torso again in Python: as model=encoder, model=torso or "
        "model=(encoder, torso), or as part of method= to resume."
    )


def _get_model_class(description: dict[str, Any], user_code: Sequence[Any]) -> type[PolicyModel]:
    if (model_id := description["type"]) in POLICY_MODEL_CLASSES:
        return POLICY_MODEL_CLASSES[model_id]
    if model_id != _USER_ID:
        raise make_unknown_name_error("policy model type", model_id, POLICY_MODEL_CLASSES)
    name = description["class_name"]
    for candidate in user_code:
        is_model_class = isinstance(candidate, type) and issubclass(candidate, PolicyModel)
        if is_model_class and candidate.__name__ == name:
            return cast(type[PolicyModel], candidate)
    raise OutriderError(
        f"This policy is a {name}, which is user code and is not stored. Pass that class again "
        f"in Python: as model={name}, or as part of method= to resume."
    )
