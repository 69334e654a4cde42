"""The claim registry: each module defines one `CLAIM`, and its file name is the claim's name."""

import importlib
import pkgutil

from outrider.core.errors import make_unknown_name_error
from outrider.reproductions.claim import Claim


def list_claim_names() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def get_claim(name: str) -> Claim:
    if name not in list_claim_names():
        raise make_unknown_name_error("claim", name, list_claim_names())
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}").CLAIM
