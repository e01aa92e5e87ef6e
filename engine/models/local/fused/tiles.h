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
        const bits *input = inputs + i / 2 * group_bytes(format) / 4;
        ivec weights = i % 2 ? high : low, *to = &whole[i / 2][i % 2];
        if (format == BYTES) *to = add_byte_products(*to, spread(input), weights);
        else if (format == WORDS) *to = add_word_products(*to, spread(input), weights);
        else sum[i / 2][i % 2] += *(const float *)input * (vec)weights;
    }
}

INLINE void fetch(int format, Ahead *ahead) {
    __builtin_prefetch(ahead->at, 0, 2);
    if (step_bytes(format) > 64) __builtin_prefetch(ahead->at + 64, 0, 2);
    ahead->at += ahead->pace;
}

// One run of a group. Its 16-bit sums take the registers, and are then added to `whole` in memory.
INLINE void run_of(int height, const bits *group, int run, const char *b, Ahead *ahead, ivec whole[][2]) {
    ivec halves[TILE_ROWS][2];
    UNROLLED for (int i = 0; i < 2 * height; i++) halves[i / 2][i % 2] = spread(group + (i / 2 * group_bytes(BYTES) + GROUP) / 4 + run);
    _Pragma("GCC unroll 1") for (int k = 0; k < RUN / 4; k++) {
        fetch(BYTES, ahead);
        step(height, BYTES, group + run * RUN / 4 + k, b + k * step_bytes(BYTES), 0, halves);
    }
    UNROLLED for (int i = 0; i < 2 * height; i++) whole[i / 2][i % 2] = add_word_products(whole[i / 2][i % 2], halves[i / 2][i % 2], (ivec){0} + 0x10001);
}

INLINE void tile_of(int height, int format, Rows a, const char *b, long groups, Ahead ahead, float *out, long stride) {
    const long steps = GROUP * input_bytes(format) / 4, apart = a.count * group_bytes(format) / 4;
    for (long first = 0, count; first < groups; first += count) {
        count = is_whole(format) ? stretch_of(groups - first) : groups;
        vec sum[TILE_ROWS][2];
        ivec whole[TILE_ROWS][2];
        UNROLLED for (int i = 0; i < 2 * height; i++) sum[i / 2][i % 2] = splat(0), whole[i / 2][i % 2] = (ivec){0};
        const bits *inputs = (const bits *)a.inputs + first * apart;
        if (has_runs(format)) {
            for (unsigned long run = 0; run < count * GROUP / RUN; run++, b += RUN * PANEL)
                run_of(height, inputs + run / (GROUP / RUN) * apart, run % (GROUP / RUN), b, &ahead, whole);
        } else {
            for (unsigned long k = 1; k <= count * steps; k++, b += step_bytes(format)) {
                fetch(format, &ahead);
                step(height, format, inputs, b, sum, whole);
                inputs += k % steps ? 1 : 1 + apart - steps;
            }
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
#define CASE(h, f) case 4 * h + f: if (h <= TILE_ROWS && (f != BYTES || ROUNDED == BYTES)) tile_of(h, f, a, b, groups, ahead, out, stride); break;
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
        Rows part = {a.inputs + (first + row) * group_bytes(format), a.units + first + row, a.count};
        Ahead ahead = {next + t * pace * groups * GROUP * input_bytes(format) / 4, pace};
        // Whole tiles are fastest, but the last two are made even, since a very low one would leave units idle.
        count = t == tiles - 2 ? (height - row + 1) / 2 : least(height - row, TILE_ROWS);
        tile(count, format, part, panel, groups, ahead, out + row * stride, stride);
    }
}
