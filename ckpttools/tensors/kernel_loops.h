/* The kernel's loops. kernel_paths.h includes this once for each instruction set, having defined:
 *
 *   PATH(name)     the name with the instruction set's suffix
 *   TARGET         the attribute that lets the compiler use that set
 *   LANES          floats in a vector
 *   TILE_VECTORS   vectors across one register tile of the low-rank product
 *   MULTIPLY_ADD   a * b + c on vectors
 *   WIDEN_HALVES, ROUND_HALVES   optional: convert LANES values from and to float16 in hardware
 *
 * The other loops are plain C without branches, which the compiler vectorises.
 */

typedef float PATH(vector) __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

TARGET static void PATH(widen)(const void *restrict source, int kind, u32 *restrict out, size_t count) {
    const u16 *halves = source;
    size_t i = 0;
    if (kind == FLOAT32) {
        memcpy(out, source, 4 * count);
    } else if (kind == BFLOAT16) {
        for (; i < count; i++) out[i] = (uint32_t)halves[i] << 16;
    } else {
#ifdef WIDEN_HALVES
        for (; i + LANES <= count; i += LANES) WIDEN_HALVES(halves + i, out + i);
#endif
        for (; i < count; i++) out[i] = widen_float16(halves[i]);
    }
}

TARGET static void PATH(round)(const u32 *restrict source, void *restrict out, int kind, size_t count) {
    u16 *halves = out;
    size_t i = 0;
    if (kind == FLOAT32) {
        memcpy(out, source, 4 * count);
    } else if (kind == BFLOAT16) {
        for (; i < count; i++) halves[i] = round_to_bfloat16(source[i]);
    } else {
#ifdef ROUND_HALVES
        for (; i + LANES <= count; i += LANES) ROUND_HALVES(source + i, halves + i);
#endif
        for (; i < count; i++) halves[i] = round_to_float16(source[i]);
    }
}

TARGET static int PATH(all_finite)(const void *values, int kind, size_t count) {
    if (kind == FLOAT32) {
        int32_t largest = 0;
        for (size_t i = 0; i < count; i++) {
            int32_t size = (int32_t)(((const u32 *)values)[i] & 0x7FFFFFFF);
            largest = size > largest ? size : largest;
        }
        return largest < 0x7F800000;
    }
    int16_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        int16_t size = (int16_t)(((const u16 *)values)[i] & 0x7FFF);
        largest = size > largest ? size : largest;
    }
    return largest < (kind == BFLOAT16 ? 0x7F80 : 0x7C00);
}

TARGET static int PATH(convert)(const char *source, int source_kind, char *out, int out_kind, size_t count) {
    ALIGNED uint32_t wide[CHUNK];
    int is_finite = 1;
    for (size_t done = 0; done < count; done += CHUNK) {
        size_t step = smaller(CHUNK, count - done);
        const char *from = source + done * width_of(source_kind);
        char *to = out + done * width_of(out_kind);
        if (source_kind == FLOAT32) {
            PATH(round)((const u32 *)from, to, out_kind, step);
        } else if (out_kind == FLOAT32) {
            PATH(widen)(from, source_kind, (u32 *)to, step);
        } else {
            PATH(widen)(from, source_kind, wide, step);
            PATH(round)(wide, to, out_kind, step);
        }
        is_finite &= PATH(all_finite)(to, out_kind, step);
    }
    return is_finite;
}

/* One panel of the product for TILE_ROWS rows. Every element is the same chain of multiply-adds, in order of rank. */
TARGET static inline void PATH(multiply_panel)(const f32 *const *lefts, const f32 *panel, size_t rank, float *out) {
    for (size_t column = 0; column < PANEL; column += TILE_VECTORS * LANES) {
        PATH(vector) sums[TILE_ROWS][TILE_VECTORS] = {0};
        for (size_t k = 0; k < rank; k++) {
            const PATH(vector) *right = (const PATH(vector) *)(panel + k * PANEL + column);
            UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
                PATH(vector) left = lefts[row][k] - (PATH(vector)){0};
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[row][v] = MULTIPLY_ADD(left, right[v], sums[row][v]);
            }
        }
        UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) ((PATH(vector) *)(out + row * CHUNK + column))[v] = sums[row][v];
        }
    }
}

/* Add `count` values of the product to the run's elements from `at` on. `update` is overwritten. */
TARGET static inline int PATH(add_update)(const LowRank *job, size_t at, float *restrict update, size_t count) {
    const char *base = job->base + at * width_of(job->base_kind);
    char *out = job->out + at * width_of(job->out_kind);
    if (job->base_kind == BFLOAT16) {
        for (size_t i = 0; i < count; i++) update[i] += float_of((uint32_t)((const u16 *)base)[i] << 16);
    } else {
        ALIGNED float wide[CHUNK];
        PATH(widen)(base, job->base_kind, (u32 *)wide, count);
        for (size_t i = 0; i < count; i++) update[i] += wide[i];
    }
    PATH(round)((const u32 *)update, out, job->out_kind, count);
    return PATH(all_finite)(out, job->out_kind, count);
}

/* Rows `top` to `top + TILE_ROWS` by columns `first` to `first + CHUNK`, as far as they lie in the run. */
TARGET static inline int PATH(add_tile)(const LowRank *job, size_t top, size_t rows, size_t first) {
    ALIGNED float update[TILE_ROWS * CHUNK];
    size_t width = smaller(CHUNK, job->columns - first);
    const f32 *lefts[TILE_ROWS];
    int is_finite = 1;
    for (size_t row = 0; row < TILE_ROWS; row++) lefts[row] = job->left + smaller(top + row, rows - 1) * job->rank;
    for (size_t column = 0; column < width; column += PANEL) {
        PATH(multiply_panel)(lefts, job->right + (first + column) * job->rank, job->rank, update + column);
    }
    for (size_t row = top; row < smaller(top + TILE_ROWS, rows); row++) {
        size_t corner = row * job->columns + first;
        size_t begin = corner > job->skip ? corner : job->skip, end = smaller(corner + width, job->skip + job->count);
        if (begin < end) {
            float *values = update + (row - top) * CHUNK + (begin - corner);
            is_finite &= PATH(add_update)(job, begin - job->skip, values, end - begin);
        }
    }
    return is_finite;
}

TARGET static int PATH(add_low_rank)(const LowRank *job) {
    size_t rows = (job->skip + job->count + job->columns - 1) / job->columns;
    /* At high rank, all rows take one strip of the right factor while it is in the core's cache. */
    size_t strip = CHUNK * (1 + STRIP_FLOATS / (CHUNK * job->rank));
    int is_finite = 1;
    for (size_t edge = 0; edge < job->columns; edge += strip) {
        for (size_t top = 0; top < rows; top += TILE_ROWS) {
            for (size_t first = edge; first < smaller(edge + strip, job->columns); first += CHUNK) {
                is_finite &= PATH(add_tile)(job, top, rows, first);
            }
        }
    }
    return is_finite;
}

TARGET static Gaps PATH(compare)(const char *xs, int x_kind, const char *ys, int y_kind, size_t count, double atol) {
    ALIGNED float x[CHUNK], y[CHUNK];
    /* Doubles without a sign are ordered as their bits are, and a maximum of integers can be vectorised. */
    int64_t beyond = 0, largest = 0;
    for (size_t done = 0; done < count; done += CHUNK) {
        size_t step = smaller(CHUNK, count - done);
        const char *x_at = xs + done * width_of(x_kind), *y_at = ys + done * width_of(y_kind);
        if (x_kind == y_kind && !memcmp(x_at, y_at, step * width_of(x_kind))) continue;
        PATH(widen)(x_at, x_kind, (u32 *)x, step);
        PATH(widen)(y_at, y_kind, (u32 *)y, step);
        for (size_t i = 0; i < step; i++) {
            double a = x[i], b = y[i];
            int64_t is_same = (a == b) | ((a != a) & (b != b)), gap = magnitude_bits(a - b);
            gap = (gap < DOUBLE_INFINITY ? gap : DOUBLE_INFINITY) & (is_same - 1);
            beyond += gap > magnitude_bits(atol);
            largest = gap > largest ? gap : largest;
        }
    }
    Gaps gaps = {beyond, 0};
    memcpy(&gaps.largest, &largest, 8);
    return gaps;
}

#undef PATH
#undef TARGET
#undef LANES
#undef TILE_VECTORS
#undef MULTIPLY_ADD
#undef WIDEN_HALVES
#undef ROUND_HALVES
