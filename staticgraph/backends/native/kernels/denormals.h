/* denormals.h: whether the processor counts denormal numbers as zero. Portable C leaves its mode alone. */
#include "kernel.h"

#if defined(__x86_64__) && !defined(SG_PORTABLE)
#define SG_FLUSH_BITS 0x8040
SG_INLINE sg_u64 sg_get_mode(void) { return __builtin_ia32_stmxcsr(); }
SG_INLINE void sg_set_mode(sg_u64 mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__aarch64__) && !defined(SG_PORTABLE)
#define SG_FLUSH_BITS (1 << 24)
SG_INLINE sg_u64 sg_get_mode(void) {
    sg_u64 mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
SG_INLINE void sg_set_mode(sg_u64 mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#define SG_FLUSH_BITS 0
SG_INLINE sg_u64 sg_get_mode(void) { return 0; }
SG_INLINE void sg_set_mode(sg_u64 mode) { (void)mode; }
#endif

static void sg_flush_denormals(sg_int flush) {
    const sg_u64 old = sg_get_mode(), wanted = flush ? old | SG_FLUSH_BITS : old & ~(sg_u64)SG_FLUSH_BITS;
    if (wanted != old) sg_set_mode(wanted);
}
