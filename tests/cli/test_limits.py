"""The command offers what the library takes."""

from staticgraph import backends
from staticgraph.backends import options
from staticgraph.cli import export, limits
from staticgraph.data import pictures, request
from staticgraph.exporters.c_export import folder
from staticgraph.exporters.c_export.processors import PROCESSORS


def test_the_names_and_limits_are_those_of_the_library():
    assert tuple(backends.NAMES) == limits.BACKENDS
    assert options.PRECISIONS == limits.PRECISIONS
    assert tuple(PROCESSORS) == limits.PROCESSORS
    assert tuple(name for name, processor in PROCESSORS.items() if not processor.has_threads) == limits.WITH_ONE_THREAD
    assert tuple(pictures.RESAMPLINGS) == limits.RESAMPLINGS
    assert request.LARGEST_SIDE == limits.LARGEST_SIDE
    assert folder.MAIN == export.MAIN
