"""Reading ONNX models as modules that can be run, differentiated and trained."""

from staticgraph.exporters.onnx_import.module import import_onnx

__all__ = ["import_onnx"]
