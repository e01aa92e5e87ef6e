// Products of bytes without VNNI. They are summed in 16 bits, which is twice as fast as widening each one.
//
// Each half of a lane sums its 16 products of a run of 32 inputs, and only then is widened. No sum can overflow:
// a dot product is at most the product of its sides' lengths, and the units keep those lengths short enough.

#define RUN 32
#define RUN_VECTORS (RUN / LANES)

// The greatest lengths, in levels. Rounding adds at most 2 to a half's and 0.71 to a pair's.
#define HALF_LENGTH 179 // 181 * 181 is below 2^15.
#define WEIGHT_PAIR_LENGTH 126
#define INPUT_PAIR_LENGTH 105 // A pair's products saturate. The 128 added to each weight lengthens its pair by 181.02.

// Each lane takes the sum of the pairs that fall to the same half.
INLINE vec over_half(vec pair_sums) {
    UNROLLED for (int width = 4; width < LANES; width *= 2) pair_sums += swapped(pair_sums, width);
    return pair_sums;
}

// The smallest unit that keeps all pairs and halves of `count` vectors within their lengths.
INLINE float unit_for_runs(const vec *x, long count, float pair_length) {
    vec pair = splat(1e-30f), half = pair;
    for (long first = 0; first < count; first += RUN_VECTORS) {
        vec run = {0};
        UNROLLED for (int i = 0; i < RUN_VECTORS; i++) {
            vec squares = x[first + i] * x[first + i];
            squares += swapped(squares, 1);
            pair = larger(pair, squares), run += squares;
        }
        half = larger(half, over_half(run));
    }
    return sqrtf(greatest(larger(pair * (1 / (pair_length * pair_length)), half * (1.f / (HALF_LENGTH * HALF_LENGTH))))[0]);
}

// What the two halves start from, to cancel the 128 added to the weights. `levels` is the sum of a run's vectors.
INLINE int32_t run_start(vec levels) {
    ivec starts = __builtin_convertvector(over_half(levels + swapped(levels, 1)), ivec) * -128;
    return (starts[0] & 0xffff) | (uint32_t)starts[2] << 16;
}
