/* The kernel's arithmetic for each instruction set, free of Python so that it can be run under an emulator. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Checkpoints are little-endian, and the kernel swaps no bytes."
#endif

enum { FLOAT32, BFLOAT16, FLOAT16, KINDS };

enum {
    CHUNK = 512,          /* Values that pass through all steps together, in the first-level cache. */
    PANEL = 64,           /* Columns in one panel of a packed right factor. */
    TILE_ROWS = 4,
    STRIP_FLOATS = 65536, /* As much of a right factor as stays in the second-level cache. */
    TRANSPOSE_BLOCK = 16,
};

#define ALIGNED __attribute__((aligned(64)))
#define UNROLLED _Pragma("GCC unroll 4")
#define DOUBLE_INFINITY INT64_C(0x7FF0000000000000)

/* A caller's buffer may start at any address. */
typedef uint16_t u16 __attribute__((aligned(1), may_alias));
typedef uint32_t u32 __attribute__((aligned(1), may_alias));
typedef float f32 __attribute__((aligned(1), may_alias));

/* out = round(base + left @ right) over a run of a matrix's elements. `out` may be `base` itself. */
typedef struct {
    const char *base;
    char *out;
    int base_kind, out_kind;
    const f32 *left;  /* [the rows that the run touches][rank] */
    const f32 *right; /* [panel][rank][PANEL], with the last panel padded */
    size_t rank, columns;
    size_t skip; /* The column of the run's first element. */
    size_t count;
} LowRank;

typedef struct {
    int64_t beyond; /* How many pairs lie further apart than the tolerance. */
    double largest;
} Gaps;

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t width_of(int kind) { return kind == FLOAT32 ? 4 : 2; }

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

static inline int64_t magnitude_bits(double value) {
    int64_t bits;
    memcpy(&bits, &value, 8);
    return bits & INT64_MAX;
}

/* `?:` would let the compiler move a floating-point operand into a branch, and then it vectorises nothing. */
static inline uint32_t choose(int condition, uint32_t if_true, uint32_t if_false) {
    uint32_t mask = 0u - (uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

static inline uint16_t round_to_bfloat16(uint32_t bits) {
    uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    return (uint16_t)(((int32_t)(bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC00000 : rounded) >> 16);
}

/* As x86's instruction does it: a NaN keeps its sign and the top of its payload, and becomes quiet. */
static inline uint16_t round_to_float16(uint32_t bits) {
    uint32_t size = bits & 0x7FFFFFFF;
    uint32_t normal = (size - ((127u - 15) << 23) + 0xFFF + ((size >> 13) & 1)) >> 13;
    /* Floats next to 0.5 are as far apart as float16's subnormals, so this addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t half = choose(size < bits_of(0x1p-14f), subnormal, normal);
    half = choose(size >= bits_of(0x1p16f), 0x7C00, half);
    half = choose(size > 0x7F800000, 0x7E00 | ((size >> 13) & 0x3FF), half);
    return (uint16_t)(half | ((bits >> 16) & 0x8000));
}

static inline uint32_t widen_float16(uint16_t half) {
    uint32_t size = half & 0x7FFFu;
    uint32_t bits = choose(size < 0x400, bits_of((float)(int32_t)size * 0x1p-24f), (size << 13) + ((127u - 15) << 23));
    bits |= choose(size >= 0x7C00, 0x7F800000, 0) | choose(size > 0x7C00, 0x400000, 0);
    return bits | ((half & 0x8000u) << 16);
}

#define PATH(name) name##_baseline
#define TARGET
#define LANES 4
#if defined(__aarch64__)
#define TILE_VECTORS 4
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#else
#define TILE_VECTORS 2
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif
#include "kernel_loops.h"

static int has_baseline(void) { return 1; }

#if defined(__x86_64__)
#define PATH(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define TILE_VECTORS 2
#define MULTIPLY_ADD _mm256_fmadd_ps
#define WIDEN_HALVES(from, to) _mm256_storeu_ps((void *)(to), _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from))))
#define ROUND_HALVES(from, to) \
    _mm_storeu_si128((void *)(to), _mm256_cvtps_ph(_mm256_loadu_ps((const void *)(from)), _MM_FROUND_TO_NEAREST_INT))
#include "kernel_loops.h"

#define PATH(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define LANES 16
#define TILE_VECTORS 4
#define MULTIPLY_ADD _mm512_fmadd_ps
#define WIDEN_HALVES(from, to) _mm512_storeu_ps((void *)(to), _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(from))))
#define ROUND_HALVES(from, to) \
    _mm256_storeu_si256((void *)(to), _mm512_cvtps_ph(_mm512_loadu_ps((const void *)(from)), _MM_FROUND_TO_NEAREST_INT))
#include "kernel_loops.h"

/* __builtin_cpu_supports also asks whether the system saves the wide registers. Older compilers lack its "f16c". */
static int has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}

static int has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

typedef struct {
    const char *name;
    int (*is_supported)(void);
    int (*all_finite)(const void *, int, size_t);
    int (*convert)(const char *, int, char *, int, size_t);
    int (*add_low_rank)(const LowRank *);
    Gaps (*compare)(const char *, int, const char *, int, size_t, double);
} Path;

#define ENTRY(set) {#set, has_##set, all_finite_##set, convert_##set, add_low_rank_##set, compare_##set}

/* From the slowest to the fastest. A processor that has one has all before it. */
static const Path PATHS[] = {
    ENTRY(baseline),
#if defined(__x86_64__)
    ENTRY(avx2),
    ENTRY(avx512),
#endif
};

static int count_supported_paths(void) {
    int count = 0;
    while (count < (int)(sizeof PATHS / sizeof *PATHS) && PATHS[count].is_supported()) count++;
    return count;
}

/* out[row][column] = source[column][row]. Strides count elements. */
typedef struct {
    const char *source;
    char *out;
    size_t rows, columns, source_stride, out_stride;
} Transposition;

/* Strides are often powers of two, so that a block's lines would evict each other. A copy is read in their place. */
static inline __attribute__((always_inline)) void transpose_blocks(const Transposition *job, const size_t width) {
    ALIGNED char block[TRANSPOSE_BLOCK][64];
    const size_t per_line = 64 / width;
    for (size_t top = 0; top < job->rows; top += per_line) {
        size_t rows = smaller(per_line, job->rows - top);
        for (size_t first = 0; first < job->columns; first += TRANSPOSE_BLOCK) {
            size_t columns = smaller(TRANSPOSE_BLOCK, job->columns - first);
            for (size_t column = 0; column < columns; column++) {
                const char *line = job->source + ((first + column) * job->source_stride + top) * width;
                if (rows == per_line) memcpy(block[column], line, 64);
                else memcpy(block[column], line, rows * width);
            }
            for (size_t row = 0; row < rows; row++) {
                char *out = job->out + ((top + row) * job->out_stride + first) * width;
                for (size_t column = 0; column < columns; column++) {
                    memcpy(out + column * width, block[column] + row * width, width);
                }
            }
        }
    }
}

/* `width` is 1, 2, 4, 8 or 16 bytes. */
static void transpose(const Transposition *job, size_t width) {
    switch (width) {
        case 1: transpose_blocks(job, 1); break;
        case 2: transpose_blocks(job, 2); break;
        case 4: transpose_blocks(job, 4); break;
        case 8: transpose_blocks(job, 8); break;
        default: transpose_blocks(job, 16);
    }
}
