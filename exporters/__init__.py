"""Ways out of staticgraph, and back in: ONNX and standalone C."""
