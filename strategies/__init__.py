"""The built-in strategies. Each runs unchanged on every backend that can serve it.

rules/      decide one step
searches/   fork, score and pick
answers/    find, compare and count final answers
Beside them are scoring for the searches, repeats and repeated_calls for `loop_guard`, and for `ban`:

phrases          finds phrases and patterns, in text that folding has made plain; gaps skips stop words
phrase_files     reads a list, whose notes and tables are phrase_layouts'
"""

from forkpoint.strategies.rules.ban import Ban
from forkpoint.strategies.rules.check import Check, Piece
from forkpoint.strategies.rules.constrain import Constrain
from forkpoint.strategies.rules.creative import Creative
from forkpoint.strategies.rules.dry import Dry
from forkpoint.strategies.rules.entropy import Entropy
from forkpoint.strategies.rules.loop_guard import LoopGuard
from forkpoint.strategies.rules.replace import Replace
from forkpoint.strategies.rules.sample import Greedy, Sample
from forkpoint.strategies.rules.temperature import AdaptiveTemperature, DynamicTemperature
from forkpoint.strategies.rules.think import Think
from forkpoint.strategies.rules.truncation import PLess, TopNSigma, Typical, Xtc
from forkpoint.strategies.searches.best_of import BestOf
from forkpoint.strategies.searches.cot import Cot
from forkpoint.strategies.searches.deepconf import DeepConf
from forkpoint.strategies.searches.diverse import Diverse
from forkpoint.strategies.searches.power import Power
from forkpoint.strategies.searches.smc import Smc
from forkpoint.strategies.searches.tree import Tree
from forkpoint.strategies.searches.vote import Vote

__all__ = [
    "AdaptiveTemperature",
    "Ban",
    "BestOf",
    "Check",
    "Constrain",
    "Cot",
    "Creative",
    "DeepConf",
    "Diverse",
    "Dry",
    "DynamicTemperature",
    "Entropy",
    "Greedy",
    "LoopGuard",
    "PLess",
    "Piece",
    "Power",
    "Replace",
    "Sample",
    "Smc",
    "Think",
    "TopNSigma",
    "Tree",
    "Typical",
    "Vote",
    "Xtc",
]
