/* Prints, for each path of the kernel, a digest of its casts and one of its low-rank sums.
 * .ci/check-kernel compares them between x86-64 and ARM, where the emulator has no Python to load the module into. */

#include <stdio.h>

#include "../ckpttools/tensors/kernel_paths.h"

enum { COUNT = (1 << 20) - 3, RANK = 5, COLUMNS = 700, ROWS = 9, SKIP = 13 };

static uint32_t source[COUNT], out[COUNT];
static float left[ROWS * RANK], right[(COLUMNS / PANEL + 1) * RANK * PANEL], base[ROWS * COLUMNS];

static uint64_t digest(uint64_t sum, const void *data, size_t nbytes) {
    for (size_t i = 0; i < nbytes; i++) sum = (sum ^ ((const unsigned char *)data)[i]) * 1099511628211u;
    return sum;
}

static void fill(float *values, size_t count) {
    for (size_t i = 0; i < count; i++) values[i] = (float)((int)(i * 7919 % 2003) - 1001) / 977;
}

int main(void) {
    /* Every float32 that is a tie for a 16-bit type, or next to one; as halves, every pattern. */
    for (uint32_t i = 0; i < COUNT; i++) source[i] = (i << 12) + i % 3 - 1;
    fill(left, sizeof left / 4), fill(right, sizeof right / 4), fill(base, sizeof base / 4);
    for (const Path *path = PATHS; path < PATHS + count_supported_paths(); path++) {
        uint64_t casts = 0, sums = 0;
        for (int to = 0; to < KINDS; to++) {
            for (int from = 0; from < KINDS; from++) {
                size_t count = COUNT - (size_t)from;
                casts += (uint64_t)path->convert((char *)source, from, (char *)out, to, count);
                casts = digest(casts, out, count * width_of(to));
                Gaps gaps = path->compare((char *)base, FLOAT32, (char *)out, to, ROWS * COLUMNS, 0.5);
                casts = digest(casts, &gaps, sizeof gaps);
            }
            LowRank job = {(char *)base, (char *)out, FLOAT32, to, left, right, RANK, COLUMNS, SKIP, ROWS * COLUMNS - 99};
            sums += (uint64_t)path->add_low_rank(&job);
            sums = digest(sums, out, job.count * width_of(to));
        }
        transpose(&(Transposition){(char *)source, (char *)out, 37, 91, 37, 91}, 4);
        casts = digest(casts, out, 37 * 91 * 4);
        printf("%s %016llx %016llx\n", path->name, (unsigned long long)casts, (unsigned long long)sums);
    }
    return 0;
}
