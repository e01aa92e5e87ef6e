// Rows times one panel: the loop that does nearly all the arithmetic, of the linear layers and of attention.

#define TILE_ROWS (LANES == 16 ? 12 : 6) // Their sums take three quarters of the registers.

// What a tile prefetches: `pace` bytes for each step that it takes.
typedef struct {
    const char *at;
    long pace;
} Ahead;

// A step takes 32 bits of each row, and this many bytes of the panel.
INLINE long step_bytes(long format) { return PANEL * weight_bytes(format) * 4 / input_bytes(format); }

INLINE void step(int height, int format, const bits *inputs, const char *b, vec sum[][2], ivec whole[][2]) {
    ivec word = *(const ivec *)b, low, high;
    if (format == BFLOAT16) low = word << 16, high = word & -0x10000;
    else if (format == WORDS) low = (ivec)((pairs)word << 8 >> 8), high = (ivec)((pairs)word >> 8);
    else low = word, high = ((const ivec *)b)[1];
    UNROLLED for (int i = 0; i < 2 * height; i++) {
        const bits *input = inputs + i / 2 * GROUP * input_bytes(format) / 4;
        ivec weights = i % 2 ? high : low, *to = &whole[i / 2][i % 2];
        if (format == BYTES) *to = add_byte_products(*to, (ivec){0} + *input, weights);
        else if (format == WORDS) *to = add_word_products(*to, (ivec){0} + *input, weights);
        else sum[i / 2][i % 2] += *(const float *)input * (vec)weights;
    }
}

INLINE void tile_of(int height, int format, Rows a, const char *b, long groups, Ahead ahead, float *out, long stride) {
    const int steps = GROUP * input_bytes(format) / 4;
    for (long first = 0, count; first < groups; first += count) {
        count = is_whole(format) ? stretch_of(groups - first) : groups;
        vec sum[TILE_ROWS][2];
        ivec whole[TILE_ROWS][2];
        UNROLLED for (int i = 0; i < 2 * height; i++) sum[i / 2][i % 2] = splat(0), whole[i / 2][i % 2] = (ivec){0};
        const bits *inputs = (const bits *)a.inputs + first * a.count * steps;
        for (unsigned long k = 1; k <= count * steps; k++, b += step_bytes(format), ahead.at += ahead.pace) {
            __builtin_prefetch(ahead.at, 0, 2);
            if (step_bytes(format) > 64) __builtin_prefetch(ahead.at + 64, 0, 2);
            step(height, format, inputs, b, sum, whole);
            inputs += k % steps ? 1 : 1 + (a.count - 1) * steps;
        }
        float *to = out;
        UNROLLED for (int r = 0; r < height; r++, to += stride) {
            UNROLLED for (int half = 0; half < 2; half++) {
                if (is_whole(format)) ((vec *)to)[half] += __builtin_convertvector(whole[r][half], vec) * a.units[first * a.count + r];
                else ((vec *)to)[half] += sum[r][half];
            }
        }
    }
}

// One copy of the loop for each height and each format, so that the sums stay in registers.
static __attribute__((noinline)) void tile(long height, long format, Rows a, const char *b, long groups, Ahead ahead, float *out, long stride) {
#define CASE(h, f) case 4 * h + f: if (h <= TILE_ROWS && (f != BYTES || BYTE_PRODUCTS)) tile_of(h, f, a, b, groups, ahead, out, stride); break;
#define CASES(h) CASE(h, FLOAT32) CASE(h, BFLOAT16) CASE(h, WORDS) CASE(h, BYTES)
    switch (4 * height + format) {
        CASES(1) CASES(2) CASES(3) CASES(4) CASES(5) CASES(6) CASES(7) CASES(8) CASES(9) CASES(10) CASES(11) CASES(12)
    }
}

// Add to `out` the products of a panel with `height` rows from `first` on.
// Each tile fetches its share of the panel at `next`, so that memory never waits for arithmetic.
INLINE void multiply(long format, Rows a, long first, int height, const char *panel, long groups, const char *next, float *out, long stride) {
    int tiles = pieces(height, TILE_ROWS), pace = (int)(step_bytes(format) + tiles - 1) / tiles;
    for (int t = 0, row = 0, count; t < tiles; t++, row += count) {
        Rows part = {a.inputs + (first + row) * GROUP * input_bytes(format), a.units + first + row, a.count};
        Ahead ahead = {next + t * pace * groups * GROUP * input_bytes(format) / 4, pace};
        // Whole tiles are fastest, but the last two are made even, since a very low one would leave units idle.
        count = t == tiles - 2 ? (height - row + 1) / 2 : least(height - row, TILE_ROWS);
        tile(count, format, part, panel, groups, ahead, out + row * stride, stride);
    }
}
