/* The probe's two loops. They share no code with the product, so that a slow kernel shows against them. */

#include <stddef.h>
#include <stdint.h>

typedef union {
    float number;
    uint32_t bits;
} Word;

static inline uint16_t to_bfloat16(Word word) { return (word.bits + 0x7FFF + (word.bits >> 16 & 1)) >> 16; }

/* The top bit of the result is set for NaN and infinity alone. */
static inline uint32_t carry_of_exponent(Word word) { return (word.bits & 0x7F800000) + 0x00800000; }

int round_all(const Word *restrict values, uint16_t *restrict out, size_t count) {
    uint32_t carries = 0;
    for (size_t at = 0; at < count; at++) {
        carries |= carry_of_exponent(values[at]);
        out[at] = to_bfloat16(values[at]);
    }
    return carries >> 31;
}

int add_and_round(const float *restrict update, uint16_t *restrict weights, size_t count) {
    uint32_t carries = 0;
    for (size_t at = 0; at < count; at++) {
        Word sum = {.bits = (uint32_t)weights[at] << 16};
        sum.number += update[at];
        carries |= carry_of_exponent(sum);
        weights[at] = to_bfloat16(sum);
    }
    return carries >> 31;
}
