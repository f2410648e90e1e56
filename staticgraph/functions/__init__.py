"""The operators that graphs are built from, with Chainer's names and defaults. See docs/operators.md.

In the examples, ``run(y)`` stands for ``sg.compile([], y)()`` as a list, rounded to three decimals.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from staticgraph import spellings as _spellings
from staticgraph.functions.activation import *
from staticgraph.functions.alignment import *
from staticgraph.functions.arithmetic import *
from staticgraph.functions.arrangement import *
from staticgraph.functions.attention import *
from staticgraph.functions.cells import *
from staticgraph.functions.contraction import *
from staticgraph.functions.convolution import *
from staticgraph.functions.distances import *
from staticgraph.functions.elementary import *
from staticgraph.functions.fourier import *
from staticgraph.functions.indexing import *
from staticgraph.functions.likelihoods import *
from staticgraph.functions.linalg import *
from staticgraph.functions.logic import *
from staticgraph.functions.losses import *
from staticgraph.functions.metrics import *
from staticgraph.functions.noise import *
from staticgraph.functions.normalization import *
from staticgraph.functions.ordering import *
from staticgraph.functions.patches import *
from staticgraph.functions.pooling import *
from staticgraph.functions.products import *
from staticgraph.functions.recurrent import *
from staticgraph.functions.reduction import *
from staticgraph.functions.regions import *
from staticgraph.functions.sampling import *
from staticgraph.functions.selection import *
from staticgraph.functions.shapes import *
from staticgraph.functions.special import *
from staticgraph.functions.strided import *

if not _TYPE_CHECKING:  # Each file lists its own names, which type checkers follow by themselves.
    __all__ = sorted(name for name, value in vars().items() if callable(value) and not name.startswith("_"))
    __getattr__ = _spellings.missing(__name__, _spellings.FUNCTIONS)
