"""Every method, modifier, bonus and standalone API, by name, and the parsing of those names.

To add a method, write a builder and add one entry that has its import path. Builders are imported
on use, so this package does not import JAX.
"""

from outrider.core.errors import OutriderError, make_unknown_name_error
from outrider.methods.registry.methods import METHODS
from outrider.methods.registry.modifiers import BONUSES, MODIFIERS
from outrider.methods.registry.specs import BonusSpec, MethodSpec, Spec
from outrider.methods.registry.standalone import STANDALONE_APIS

__all__ = [
    "BONUSES",
    "METHODS",
    "MODIFIERS",
    "STANDALONE_APIS",
    "find_specs",
    "get_baseline_name",
    "is_bonus_name",
    "parse_bonus_name",
    "parse_method_name",
]


def parse_method_name(name: str) -> tuple[MethodSpec, list[str]]:
    """Return (method, modifier names) for a name such as `ppo+rnd`, or raise `OutriderError`."""
    base, *modifier_names = _split_name(name)
    if "*" in base:
        raise OutriderError(
            "* multiplies bonuses, which are added to a learner, as in ppo+e3b*rnd."
        )
    if base in STANDALONE_APIS:
        raise OutriderError(
            f"{base} is a standalone API, not a method of solve. In Python, use "
            f"{STANDALONE_APIS[base].import_path}. docs/methods/{base}.md has an example."
        )
    if base not in METHODS:
        if base in MODIFIERS:
            example = f"{MODIFIERS[base].learners[0]}+{base}"
            raise OutriderError(
                f"{base!r} is a modifier and must follow a learner, as in {example}."
            )
        raise make_unknown_name_error("method", base, [*METHODS, *STANDALONE_APIS])
    if METHODS[base].depends_on_restore_capability and modifier_names:
        raise OutriderError(f"{base} accepts no modifiers. Add them to a learner, as in ppo+rnd.")
    for modifier_name in modifier_names:
        if is_bonus_name(modifier_name):
            parse_bonus_name(modifier_name)
        elif modifier_name not in MODIFIERS:
            raise make_unknown_name_error("modifier", modifier_name, MODIFIERS)
    return METHODS[base], modifier_names


def is_bonus_name(name: str) -> bool:
    """Return whether `name` is a bonus or has the form of a product of bonuses."""
    return "*" in name or name in BONUSES


def parse_bonus_name(name: str) -> list[BonusSpec]:
    """Return the factors of a name such as `rnd` or `e3b*rnd`, or raise `OutriderError`."""
    factor_names = [factor_name.strip() for factor_name in name.split("*")]
    for factor_name in factor_names:
        if factor_name not in BONUSES:
            raise make_unknown_name_error("bonus", factor_name, BONUSES)
    return [BONUSES[factor_name] for factor_name in factor_names]


def find_specs(name: str) -> list[Spec]:
    """Return the registered method and modifiers in `name`, which may be any display name."""
    base, *modifier_names = _split_name(name.replace("*", "+"))
    specs = METHODS.get(base), *map(MODIFIERS.get, modifier_names)
    return [spec for spec in specs if spec]


def get_baseline_name(name: str) -> str:
    """Return the method's learner without modifiers, or else `ppo`, which supports every space."""
    spec = METHODS.get(_split_name(name)[0])
    return spec.name if spec and spec.is_baseline else "ppo"


def _split_name(name: str) -> list[str]:
    return [token.strip() for token in name.lower().split("+")]
