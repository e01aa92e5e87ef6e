// How the two sides of a product are stored.
//
// The left side is `Rows`, cut into groups of GROUP inputs. The right side is panels, each PANEL columns wide:
// weights, the keys of PANEL tokens, or PANEL columns of a page's values.
//
//   format     an input                       a weight
//   FLOAT32    float32                        float32
//   BFLOAT16   float32                        16 bits, widened in registers
//   WORDS      16 bits, in its stretch's unit 8 bits, widened in registers
//   BYTES      8 bits, in its stretch's unit  8 bits, with 128 added

#define GROUP 64
#define STRETCH 4 // The most groups that are rounded with one unit.
#define GROUP_VECTORS (GROUP / LANES)
#define PANEL (2 * LANES)

enum { FLOAT32, BFLOAT16, WORDS, BYTES };

typedef struct {
    char *inputs; // [group][row], each a `group_bytes` long: the inputs, and then the start of each run.
    float *units; // [group][row], at the first group of each stretch.
    long count;
} Rows;

#define ROUNDED (LANES >= 8 ? BYTES : WORDS) // The fastest format on this processor.

INLINE int is_whole(long format) { return format >= WORDS; }
INLINE int has_runs(long format) { return format == BYTES && !VNNI; }
INLINE long input_bytes(long format) { return format == BYTES ? 1 : format == WORDS ? 2 : 4; }
INLINE long group_bytes(long format) { return GROUP * input_bytes(format) + has_runs(format) * GROUP / RUN * sizeof(bits); }
INLINE long weight_bytes(long format) { return format == FLOAT32 ? 4 : format == BFLOAT16 ? 2 : 1; }
INLINE long panel_bytes(long format, long inputs) { return pieces(inputs, GROUP) * GROUP * PANEL * weight_bytes(format); }

// How many groups the next stretch has, when so many are left.
INLINE long stretch_of(long left) { return left >= STRETCH ? STRETCH : 1L << (63 - __builtin_clzl(left)); }

// Copy `count` vectors, with zeros past `size` values. If they are going to be rounded, they get Hadamard's rotation.
// Done to both sides, that leaves their product as it is, and spreads a large value out so that the others keep
// their precision.
INLINE void read_stretch(long format, const float *x, long size, int count, vec *to) {
    vec v[STRETCH * GROUP_VECTORS];
    UNROLLED for (int i = 0; i < count; i++) {
        v[i] = splat(0);
        if (i < count - GROUP_VECTORS || i * LANES < size) v[i] = ((const vec *)x)[i];
        UNROLLED for (int shift = 0; shift < is_whole(format) * __builtin_ctz(LANES); shift++)
            v[i] = swapped(v[i], 1 << shift) + v[i] * __builtin_convertvector(1 - 2 * (lane_numbers() >> shift & 1), vec);
    }
    UNROLLED for (int shift = 0; shift < is_whole(format) * __builtin_ctz(count); shift++) {
        UNROLLED for (int i = 0; i < count; i++) {
            vec a = v[i], b = v[i ^ 1 << shift];
            if (!(i >> shift & 1)) v[i] = a + b, v[i ^ 1 << shift] = a - b;
        }
    }
    UNROLLED for (int i = 0; i < count; i++) to[i] = v[i] * (is_whole(format) ? 1 / sqrtf(count * LANES) : 1);
}

static void read_rounded(const float *x, long size, vec *to) {
    for (long count; size > 0; x += count * GROUP, size -= count * GROUP, to += count * GROUP_VECTORS) {
        count = stretch_of(pieces(size, GROUP));
        if (count == 4) read_stretch(WORDS, x, size, 4 * GROUP_VECTORS, to);
        else if (count == 2) read_stretch(WORDS, x, size, 2 * GROUP_VECTORS, to);
        else read_stretch(WORDS, x, size, GROUP_VECTORS, to);
    }
}

INLINE void read_row(long format, const float *x, long size, vec *to) {
    if (is_whole(format)) read_rounded(x, size, to);
    else for (long i = 0; i < size; i += GROUP) read_stretch(FLOAT32, x + i, size - i, GROUP_VECTORS, to + i / LANES);
}

INLINE float largest_magnitude(const vec *x, long count) {
    vec even = splat(1e-20f), odd = even;
    for (long i = 0; i < count; i += 2) even = larger(even, magnitude(x[i])), odd = larger(odd, magnitude(x[i + 1]));
    return greatest(larger(even, odd))[0];
}

// The value of one level, when `count` vectors are stored as inputs.
INLINE float input_unit(long format, const vec *x, long count) {
    if (has_runs(format)) return unit_for_runs(x, count, INPUT_PAIR_LENGTH);
    return is_whole(format) ? largest_magnitude(x, count) * (format == BYTES ? 1.f / 127 : 1.f / 32767) : 1;
}

// Store a row. Returns how much too large each of its products will be, for what was added to the weights.
INLINE float put_row(long format, Rows rows, long row, const float *given, long size) {
    long groups = pieces(size, GROUP);
    vec values[groups * GROUP_VECTORS] __attribute__((aligned(64))), *x = values, excess = {0};
    read_row(format, given, size, values);
    for (long first = 0, count; first < groups; first += count) {
        count = stretch_of(groups - first);
        float unit = input_unit(format, x, count * GROUP_VECTORS);
        ivec sum = {0};
        for (long group = first; group < first + count; group++, x += GROUP_VECTORS) {
            char *to = rows.inputs + (group * rows.count + row) * group_bytes(format);
            UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
                ivec levels = (ivec)(x[i] * (1 / unit) + ROUNDER);
                if (format == BYTES) ((bytes *)to)[i] = __builtin_convertvector(levels, bytes), sum += levels - (ivec)splat(ROUNDER);
                else if (format == WORDS) ((words *)to)[i] = __builtin_convertvector(levels, words);
                else ((vec *)to)[i] = x[i];
                if (has_runs(format) && (i + 1) % RUN_VECTORS == 0)
                    ((bits *)(to + GROUP))[i / RUN_VECTORS] = run_start(__builtin_convertvector(sum, vec)), sum = (ivec){0};
            }
        }
        rows.units[first * rows.count + row] = unit;
        excess += __builtin_convertvector(sum, vec) * unit;
    }
    return format == BYTES ? 128 * total(excess)[0] : 0;
}

// Set a panel's weight for input `k`. Whatever one lane multiplies at once lies in one 32-bit word.
INLINE void put_weight(long format, char *panel, unsigned long k, unsigned long column, float weight) {
    float rounded = is_whole(format) ? weight + ROUNDER : weight;
    bits value;
    memcpy(&value, &rounded, sizeof value);
    if (format == FLOAT32) ((bits *)panel)[k * PANEL + column] = value;
    else if (format == BFLOAT16) ((int16_t *)panel)[(k * LANES + column % LANES) * 2 + column / LANES] = value >> 16;
    else if (format == WORDS) panel[(k / 2 * LANES + column % LANES) * 4 + k % 2 * 2 + column / LANES] = value;
    else panel[(k / 4 * PANEL + column) * 4 + k % 4] = value + 128;
}

// The value of one level, when `size` values are stored as weights.
INLINE float unit_of(long format, const float *x, long size) {
    if (has_runs(format)) return unit_for_runs((const vec *)x, size / LANES, WEIGHT_PAIR_LENGTH);
    return is_whole(format) ? largest_magnitude((const vec *)x, size / LANES) / 127 : 1;
}

// Store `size` weights as one column of a panel, and return their unit.
INLINE float put_column(long format, char *panel, long column, const float *x, long size) {
    long groups = pieces(size, GROUP);
    float weights[groups * GROUP] __attribute__((aligned(64)));
    read_row(format, x, size, (vec *)weights);
    float unit = unit_of(format, weights, groups * GROUP), inverse = 1 / unit;
    for (long group = 0; group < groups; group++) {
        char *to = panel + group * panel_bytes(format, GROUP);
        _Pragma("GCC unroll 4") for (int k = 0; k < GROUP; k++) put_weight(format, to, k, column, weights[group * GROUP + k] * inverse);
    }
    return unit;
}
