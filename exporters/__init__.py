"""Ways out of staticgraph: ONNX and standalone C."""
