"""Loop nests, index arithmetic and scalar code, as C and CUDA share them."""
