"""python -m examples.benchmarks NAME [options], from the root of a checkout. NAME --help explains one.

A benchmark is a function that yields the rows of a table. Its parameters are its options.
"""

import argparse
import importlib
import inspect
import sys

from .harness import print_table

# The module of each, which is imported only when it is asked for, since most need another engine.
BENCHMARKS = {
    "training": ("training", "Training steps, first steps and memory, beside PyTorch, JAX or Chainer"),
    "against": ("training", "Training steps of this checkout beside those of another"),
    "plans": ("ratios", "The planned memory of the training steps"),
    "ratios": ("ratios", "Threads, batch sizes, memory limits and other pairs of ways to run one step"),
    "precision": ("ratios", "The time and the arena of each training step in bfloat16, beside float32"),
    "winograd": ("ratios", "The rounding error of convolutions, with Winograd's algorithm and without"),
    "products": ("kernels", "Matrix products, as a share of the processor's peak"),
    "cores": ("kernels", "An estimate for more cores than the machine has"),
    "scaling": ("scaling", "Several MPI ranks, and an estimate for many hosts"),
    "functions": ("functions", "Each function and layer, forward and gradient, beside PyTorch"),
    "algebra": ("algebra", "Linear algebra, spectra, a Gaussian process and a log-mel front end, beside PyTorch"),
    "files": ("files", "Saving, loading, importing and exporting, beside PyTorch and onnxruntime"),
    "decoding": ("sequences", "Decoding with a key and value cache, beside PyTorch"),
    "large-decoding": ("sequences", "Decoding with 135M weights, in each precision"),
    "lengths": ("sequences", "Training on batches of varying size and length, beside PyTorch"),
    "ranges": ("sizes", "New sizes in a prepared range, sizes in turn, and a range beside fixed shapes"),
    "first-call": ("sizes", "The first call with an empty cache and with a warm one"),
    "many-sizes": ("sizes", "The memory of a process that meets 10,000 sizes"),
    "serving": ("sizes", "A stream of requests of new sizes, beside onnxruntime"),
    "inference": ("onnx_models", "resnet18 and MiniLM, beside onnxruntime"),
    "int8": ("onnx_models", "MiniLM in int8, beside onnxruntime's"),
    "onnx-models": ("onnx_models", "Four imported models, checked against onnxruntime and fine-tuned"),
    "microcontroller": ("board", "A keyword spotter in float32 and int8, on an emulated Cortex-M4"),
    "shipping": ("shipping", "The size and the latency of that model as ONNX, saved, as C and as WebAssembly"),
    "torch-steps": ("torch_steps", "Seven whole PyTorch steps under compile_torch"),
    "torch-call": ("torch_steps", "The cost of one call of compile_torch"),
    "graphs": ("graphs", "GCN, GraphSAGE and GAT on a whole graph, beside PyTorch"),
    "torch-models": ("torch_models", "Five published models under compile_torch"),
    "torch-frozen": ("torch_models", "A new head on resnet50, and LoRA, with the frozen weights in int8"),
    "torch-first-step": ("torch_models", "Their first step from empty caches, beside torch.compile"),
    "torch-architectures": ("torch_architectures", "Forty published architectures, checked against PyTorch"),
}


def run(name, arguments):
    module = importlib.import_module(f".{BENCHMARKS[name][0]}", __package__)
    benchmark = getattr(module, name.replace("-", "_"))
    parser = argparse.ArgumentParser(
        f"python -m {__package__} {name}",
        description=inspect.getdoc(benchmark),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    call = inspect.signature(benchmark).bind_partial()
    for key, parameter in call.signature.parameters.items():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            parser.add_argument(key, nargs="*" if parameter.kind is parameter.VAR_POSITIONAL else None)
        elif parameter.default is False:
            parser.add_argument(f"--{key}", action="store_true")
        else:
            parser.add_argument(f"--{key}", type=type(parameter.default), default=parameter.default, help="%(default)r")
    call.arguments.update(vars(parser.parse_intermixed_args(arguments)))
    print_table(benchmark(*call.args, **call.kwargs))


def main(name="--help", *arguments):
    if name in BENCHMARKS:
        return run(name, arguments)
    print(__doc__.splitlines()[0], end="\n\n")
    print_table({"name": key, "measures": summary} for key, (_, summary) in BENCHMARKS.items())
    if name not in ("--help", "-h"):
        raise SystemExit(f"no benchmark is called {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
