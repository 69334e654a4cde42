"""Program synthesis from input-output examples."""

from outrider.programs.karel import KAREL, World
from outrider.programs.language import Language
from outrider.programs.lists import LISTS
from outrider.programs.synthesizer import Synthesiser, train

__all__ = ["KAREL", "LISTS", "Language", "Synthesiser", "World", "train"]
