/* vector.h: the vector type. The includer defines `real`, SG_VECTOR_BYTES and SG_PANEL_VECTORS.
 * This header and those that build on it may be compiled with fused multiply-adds. */
#include "kernel.h"

#define LANES ((long)(SG_VECTOR_BYTES / sizeof(real)))
#define PANEL (SG_PANEL_VECTORS * LANES)
#define WHOLE_VECTORS(count) (((count) + LANES - 1) / LANES * LANES)
#define UNROLLED _Pragma("GCC unroll 16")

typedef real vec __attribute__((vector_size(SG_VECTOR_BYTES), aligned(sizeof(real)), may_alias));
