/* Makes a process see a processor without AVX-512, to compare engines on AVX2. JAX's products and onnxruntime pick their
 * kernels by CPUID and heed no flag. It needs Linux, and `cpuid_fault` in /proc/cpuinfo.
 *
 *     cc -shared -fPIC -O2 hide_avx512.c -o hide_avx512.so
 *     LD_PRELOAD=$PWD/hide_avx512.so STATICGRAPH_CFLAGS=-march=haswell python -m examples.benchmarks training
 *
 * The peers also need ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 and
 * XLA_FLAGS=--xla_cpu_max_isa=AVX2.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static void answer_cpuid(int number, siginfo_t *info, void *context) {
    greg_t *const registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2)) {
        signal(number, SIG_DFL); /* A real fault, which now happens again. */
        return;
    }
    const unsigned leaf = registers[REG_RAX], part = registers[REG_RCX];
    unsigned a, b, c, d;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, part, a, b, c, d);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && part == 0) b &= ~0xdc230000, c &= ~0x5842, d &= ~0x3c0010c; /* All of AVX-512, and AMX. */
    if (leaf == 7 && part == 1) a &= ~0x20, d &= ~0x80000;                       /* Its bfloat16, and AVX10. */
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void trap_cpuid(void) {
    if (strncmp(program_invocation_short_name, "python", 6)) return; /* Compilers handle the signal themselves. */
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO}, NULL);
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) perror("hide_avx512"), exit(1);
}
