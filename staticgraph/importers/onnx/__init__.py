"""Reading ONNX models as modules that can be run, differentiated and trained."""

from staticgraph.importers.onnx.module import import_onnx

__all__ = ["import_onnx"]
