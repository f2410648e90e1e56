/* linalg.cuh: factorizations and solvers, as ops/linalg.py defines them. It follows prelude.cuh. All operands are dense.
 * A block of threads factors one matrix in place, and a thread solves for one column. */

template <class T> SG_INLINE T sg_magnitude(T x) { return x < 0 ? -x : x; }
template <class T> SG_INLINE T sg_not_a_number() { return (T)__uint_as_float(0x7FC00000u); }

template <class T> SG_INLINE void sg_cholesky(T *matrices, sg_i64 n) {
    T *const a = matrices + blockIdx.x * n * n;
    bool is_positive = true;
    for (sg_i64 k = 0; k < n && is_positive; k++) {
        const T root = (T)sqrt((double)a[k * n + k]);
        is_positive = a[k * n + k] / root > 0;
        __syncthreads();
        for (sg_i64 r = k + threadIdx.x; r < n; r += SG_BLOCK) {
            const T below = a[r * n + k] / root;
            a[k * n + r] = 0;
            a[r * n + k] = below;
        }
        __syncthreads();
        const sg_i64 rest = n - k - 1;
        for (sg_i64 cell = threadIdx.x; cell < rest * rest; cell += SG_BLOCK) {
            const sg_i64 r = k + 1 + cell / rest, c = k + 1 + cell % rest;
            if (c <= r) a[r * n + c] -= a[r * n + k] * a[c * n + k];
        }
        __syncthreads();
    }
    for (sg_i64 cell = threadIdx.x; cell < n * n && !is_positive; cell += SG_BLOCK) a[cell] = sg_not_a_number<T>();
}

template <class T> SG_INLINE void sg_lu(T *matrices, sg_i64 n) {
    T *const a = matrices + blockIdx.x * (n + 2) * n;
    T *const order = a + n * n;
    for (sg_i64 r = threadIdx.x; r < n; r += SG_BLOCK) order[r] = (T)r;
    for (sg_i64 k = 0; k < n; k++) {
        sg_i64 best = k; /* Each thread finds it for itself, from loads that they all share. */
        for (sg_i64 r = k + 1; r < n; r++)
            if (sg_magnitude(a[r * n + k]) > sg_magnitude(a[best * n + k])) best = r;
        const T pivot = a[best * n + k];
        __syncthreads();
        for (sg_i64 c = threadIdx.x; c <= n; c += SG_BLOCK) { /* The order is one more column. */
            T *const upper = c < n ? a + k * n + c : order + k;
            T *const lower = c < n ? a + best * n + c : order + best;
            const T held = *upper;
            *upper = *lower;
            *lower = held;
        }
        if (threadIdx.x == 0) order[n + k] = best == k ? pivot : -pivot;
        __syncthreads();
        for (sg_i64 r = k + 1 + threadIdx.x; r < n && pivot != 0; r += SG_BLOCK) a[r * n + k] /= pivot;
        __syncthreads();
        const sg_i64 rest = n - k - 1;
        for (sg_i64 cell = threadIdx.x; cell < rest * rest; cell += SG_BLOCK) {
            const sg_i64 r = k + 1 + cell / rest, c = k + 1 + cell % rest;
            a[r * n + c] -= a[r * n + k] * a[k * n + c];
        }
        __syncthreads();
    }
}

/* One column, whose rows are `pitch` apart. */
template <class T>
SG_INLINE void sg_substitute(const T *a, T *x, sg_i64 n, sg_i64 pitch, bool is_upper, bool is_unit, bool is_transposed) {
    for (sg_i64 done = 0; done < n; done++) {
        const sg_i64 r = is_upper ? n - 1 - done : done, known = is_upper ? r + 1 : 0;
        double rest = x[r * pitch];
        for (sg_i64 j = known; j < known + done; j++) rest -= a[is_transposed ? j * n + r : r * n + j] * x[j * pitch];
        x[r * pitch] = is_unit ? (T)rest : (T)rest / a[r * n + r];
    }
}

/* `work` is as large as b. With `is_lu`, `flag` says whether to transpose, and otherwise whether a is upper. */
template <class T>
SG_INLINE void sg_solve(const T *matrices, const T *b, T *work, T *y, sg_i64 count, sg_i64 n, sg_i64 columns, bool is_lu,
                        bool flag) {
    const sg_i64 index = SG_THREAD / columns, start = index * n * columns + SG_THREAD % columns;
    if (index >= count) return;
    const T *const a = matrices + index * (is_lu ? n + 2 : n) * n;
    const T *const order = a + n * n;
    T *const x = work + start;
    for (sg_i64 r = 0; r < n; r++) x[r * columns] = b[start + (is_lu && !flag ? (sg_i64)order[r] : r) * columns];
    if (is_lu) {
        sg_substitute(a, x, n, columns, false, !flag, flag);
        sg_substitute(a, x, n, columns, true, flag, flag);
    } else sg_substitute(a, x, n, columns, flag, false, false);
    bool is_singular = false;
    for (sg_i64 r = 0; r < n; r++) is_singular |= a[r * n + r] == 0;
    for (sg_i64 r = 0; r < n; r++)
        y[start + (is_lu && flag ? (sg_i64)order[r] : r) * columns] = is_singular ? sg_not_a_number<T>() : x[r * columns];
}

SG_KERNEL sg_cholesky_float32(float *a, sg_i64 n) { sg_cholesky(a, n); }
SG_KERNEL sg_cholesky_float64(double *a, sg_i64 n) { sg_cholesky(a, n); }
SG_KERNEL sg_lu_float32(float *a, sg_i64 n) { sg_lu(a, n); }
SG_KERNEL sg_lu_float64(double *a, sg_i64 n) { sg_lu(a, n); }

SG_KERNEL sg_solve_float32(const float *a, const float *b, float *work, float *y, sg_i64 count, sg_i64 n, sg_i64 columns,
                           sg_i64 is_lu, sg_i64 flag) {
    sg_solve(a, b, work, y, count, n, columns, is_lu, flag);
}

SG_KERNEL sg_solve_float64(const double *a, const double *b, double *work, double *y, sg_i64 count, sg_i64 n, sg_i64 columns,
                           sg_i64 is_lu, sg_i64 flag) {
    sg_solve(a, b, work, y, count, n, columns, is_lu, flag);
}
