"""The operators that graphs are built from, with Chainer's names, arguments and defaults.

In the examples, ``run(y)`` stands for ``sg.compile([], y)()`` as a list, rounded to three decimals.

**Dtypes.** The operands of a function are floats of one dtype, which the result has too. Arrays keep their dtype.
Python numbers and lists take the dtype of the tensor beside them, and alone they are float32 or int32. The exceptions
are these:

- In convolutions and ``linear``, ``W`` and ``b`` may each have another float dtype than ``x``. The result has the dtype
  of ``x``, and each gradient has that of its own operand.
- ``add``, ``subtract``, ``multiply``, ``negative``, ``absolute``, ``maximum``, ``minimum``, ``sum``, ``max``, ``min``
  and ``argmax`` also take signed integers.
- ``cast``, ``where``, comparisons, indexing, ``as_strided``, ``stop_gradient`` and the shape functions take any dtype.

Sums, matrix products and normalizations of float16 or bfloat16 compute in float32, and round once. So does arithmetic
with a named size, or with a number that the dtype cannot hold, as in ``x * 65536``.

**Named sizes.** Any axis of any operand may have a name. ``x.shape`` holds such sizes, and they take ``+ - * // %``
with ints and with each other. They may stand in shapes, slices, ``ksize``, ``stride``, ``outsize`` and ``dims``, and
beside a tensor as a scalar, but not in ``pad``, ``dilate`` or ``pad_width``. ``cast(size, dtype)`` makes a size a
tensor, and ``arange(size)`` counts up to it. Two different names broadcast to the larger value, so 0 against 1 is
refused unless the 1 is written as an int. A check that needs a named size runs when the size is bound, and its error
names the source line that built the operator.

**Windows.** ``ksize``, ``stride``, ``pad`` and ``dilate`` are an int, or a tuple with one entry for each spatial axis.
On an axis of size ``d``, position ``o`` and kernel offset ``j`` read index ``o*stride - pad + j*dilate``, and anything
outside the axis is padding. A window spans ``e = dilate*(ksize - 1) + 1`` elements. There are
``floor((d + 2*pad - e) / stride) + 1`` positions, and there must be at least one. ``cover_all`` rounds up instead, and
keeps a last window even if it holds only padding.

Convolutions do not flip their kernel, and pad with zeros. The default ``outsize`` of a deconvolution is
``stride*(d - 1) + e - 2*pad``. Max pooling pads with minus infinity, and its padding never gets a gradient. ``col2im``
adds overlaps in row-major order of the offsets, so it gives the same bits on every backend.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from staticgraph import hints as _hints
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
from staticgraph.functions.filled import *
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
    __getattr__ = _hints.missing(__name__, _spellings.FUNCTIONS)
    _hints.add_keyword_hints(__name__)
