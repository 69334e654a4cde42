"""The types of the registry's entries."""

import pkgutil
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Spec:
    """A named entry of the registry.

    Attributes:
        name: The name that users pass.
        summary: One sentence for `outrider methods`.
        source: The authors, year and title of the paper.
        builder_path: The builder's import path, relative to the `outrider` package.
        is_recurrent: Whether the resulting policy is recurrent.
        learns_distance: Whether novelty is a learned distance, which tolerates noisy observations.
        returns_to_rare_states: Whether the method returns to rarely visited states, and learns from
            a single success.
    """

    name: str
    summary: str
    source: str
    builder_path: str
    _: KW_ONLY
    is_recurrent: bool = False
    learns_distance: bool = False
    returns_to_rare_states: bool = False

    @property
    def import_path(self) -> str:
        return f"outrider.{self.builder_path}"

    def load_builder(self) -> Any:
        """Import and return the builder, which may import JAX."""
        return pkgutil.resolve_name(self.import_path)


@dataclass(frozen=True, kw_only=True)
class MethodSpec(Spec):
    """A method of `solve`. Its builder maps an `EnvMetadata` to a `Method`.

    Attributes:
        deviation: A deviation from the source, which every run reports.
        has_learning_rate: Whether the method trains by gradient descent, and so has that setting.
        is_baseline: Whether this is a learner without exploration, to which `compare` compares its
            modified variants.
        depends_on_restore_capability: Whether the builder also takes a `RestoreCapability`, and
            returns a `MethodSchedule` whose components depend on it. Modifiers are then rejected.
    """

    deviation: str = ""
    has_learning_rate: bool = True
    is_baseline: bool = False
    depends_on_restore_capability: bool = False


@dataclass(frozen=True, kw_only=True)
class ModifierSpec(Spec):
    """A modifier. Its builder maps an `Agent` and an `EnvMetadata` to the modified `Agent`.

    Attributes:
        learners: The methods that `outrider methods --json` lists it with.
    """

    learners: tuple[str, ...] = ("ppo",)


@dataclass(frozen=True, kw_only=True)
class BonusSpec(ModifierSpec):
    """A modifier that adds a reward stream. Its builder takes no arguments and returns a `Measure`.

    Attributes:
        has_stable_scale: Whether novelty keeps its scale during training, as counts do, and so
            needs no standardization.
    """

    has_stable_scale: bool = False


class StandaloneSpec(Spec):
    """A method with its own Python API. Its builder is that public class, function or module."""


def index_by_name[Entry: Spec](*specs: Entry) -> dict[str, Entry]:
    specs_by_name = {spec.name: spec for spec in specs}
    assert len(specs_by_name) == len(specs), "Two registry entries have the same name."
    return specs_by_name
