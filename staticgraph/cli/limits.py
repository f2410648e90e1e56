"""The names and limits that the manual gives for the library's arguments. A test holds them to the library's own."""

PRECISIONS = ("float32", "bfloat16", "int8")
BACKENDS = ("native", "numpy", "cupy")
PROCESSORS = ("host", "x86-64-v3", "aarch64", "wasm32", "portable")
WITH_ONE_THREAD = ("wasm32", "portable")
RESAMPLINGS = ("bilinear", "bicubic")
LARGEST_SIDE = 4096
