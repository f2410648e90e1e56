"""The GPU executor. Only device.py and cublas.py need a GPU; the rest plans and prints without one.

**Streams and state.** A call waits for CuPy's current stream, and returns when the step has finished. NumPy arguments
go through pinned memory, and arrays on the GPU are copied there. State stays on the GPU until ``.value``, a checkpoint,
an export or another backend needs it. CUDA does not survive a ``fork``, so a child gets ``BackendError`` if it calls a
function or reads state that is newer on the GPU.

**Devices.** A process uses CuPy's current device at its first compilation, or under ``mpiexec`` the GPU of its local
rank modulo their number. NVRTC and cuBLAS must be those of the release of CUDA that CuPy was built for. A GPU that is
newer than NVRTC gets PTX, which the driver compiles. Cubins are cached in ``STATICGRAPH_CACHE``. To compile the text of
``function.source("cupy")`` yourself, use ``nvcc -cubin -arch=sm_90 --fmad=false``.

**Memory.** ``plan.peak_bytes`` leaves out the CUDA context, loaded code and 32 MiB for cuBLAS. The host also keeps a
copy of the state and of NumPy arguments. Before an arena grows, all unused memory in CuPy's default pool goes back to
the driver.

**Launches.** The second call with a set of sizes captures its kernels as one CUDA graph, which later calls replay. A
``CustomOp`` or an all-reduce ends one graph and starts the next. ``check_numerics`` and ``profile`` wait after each
kernel. A failed index check sets a flag on the device, and no kernel writes state once the flag is set. If several
indices are bad, the error may name any of them.

**Numbers.** Kernels neither contract ``a*b + c`` nor flush denormals, and no sum depends on timing. So a step should
repeat bit for bit on one model of GPU and one version of CUDA. Dropout masks, ``im2col`` and ``col2im`` have the bits
of the CPU backends. A float32 product of more than 4,096 terms is summed in pieces, and the patches of a convolution
are made 64 MiB at a time.
"""
