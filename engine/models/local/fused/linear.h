// Linear layers: their weights are packed once, and each step's rows go over them in blocks.

#define BLOCK_BYTES (LANES == 16 ? 400 << 10 : 200 << 10) // Of inputs: they stay in the second cache.
#define MAX_BLOCK_ROWS 192
#define NEIGHBOURS 3
#define READ_AHEAD 8192 // Bytes.

enum { STORE, ADD, GATE };

long weight_format(long rounded, long fits_16_bits) { return rounded ? ROUNDED : fits_16_bits ? BFLOAT16 : FLOAT32; }
long matrix_bytes(const Matrix *m) { return m->outputs / PANEL * panel_bytes(m->format, m->inputs); }

// `weights` has a row for each of `count` outputs, from `first` on.
void pack(const Matrix *m, const float *weights, long first, long count, long threads) {
#pragma omp parallel for schedule(static, PANEL) num_threads(threads)
    for (long i = first; i < first + count; i++) {
        char *panel = m->panels + i / PANEL * panel_bytes(m->format, m->inputs);
#define PACK(f) if (m->format == f) m->units[i] = put_column(f, panel, i % PANEL, weights + (i - first) * m->inputs, m->inputs);
        PACK(FLOAT32) PACK(BFLOAT16) PACK(WORDS) PACK(BYTES)
    }
}

INLINE Rows inputs_of(const Step *s) { return (Rows){(char *)s->inputs, s->units, s->rows}; }

// Make `x` a row of the inputs for the next call of `linear`.
static void feed(const Step *s, const Matrix *m, long row, const float *x) {
#define FEED(f) if (m->format == f) s->excess[row] = put_row(f, inputs_of(s), row, x, m->inputs);
    FEED(FLOAT32) FEED(BFLOAT16) FEED(WORDS) FEED(BYTES)
}

// With GATE, a panel's first half is the gate and its second the value: y = silu(gate) * value.
INLINE void apply_panel(const Step *s, const Matrix *m, long p, long first, long height, float *y, long stride, int mode) {
    long size = panel_bytes(m->format, m->inputs);
    const char *panel = m->panels + p * size, *next = panel + (height <= TILE_ROWS ? READ_AHEAD : size);
    const vec *units = (const vec *)m->units + 2 * p, *bias = (const vec *)m->bias + 2 * p;
    vec out[MAX_BLOCK_ROWS][2] __attribute__((aligned(64)));
    float gain = m->gain;
    y += first * stride + p * (mode == GATE ? LANES : PANEL);
    for (long r = 0; r < height; r++) {
        out[r][0] = out[r][1] = splat(-s->excess[first + r]);
        __builtin_prefetch(y + r * stride, 1, 2);
        if (mode != GATE) __builtin_prefetch(y + r * stride + LANES, 1, 2);
    }
    multiply(m->format, inputs_of(s), first, height, panel, pieces(m->inputs, GROUP), next, (float *)out, PANEL);
    for (long r = 0; r < height; r++) {
        vec low = out[r][0] * units[0], high = out[r][1] * units[1], *to = (vec *)(y + r * stride);
        if (m->bias) low += bias[0], high += bias[1];
        if (mode == GATE) to[0] = low / (1.f + exponential(-larger(splat(-80), low), 0)) * high;
        else if (mode == ADD) to[0] += low * gain, to[1] += high * gain;
        else to[0] = low * gain, to[1] = high * gain;
    }
}

// Each thread reads its own run of panels in order, and then helps its neighbours with theirs: cores that other
// work shares seldom run at one speed. Between two calls there must be a barrier.
static void linear(const Step *s, const Matrix *m, float *y, long stride, int mode) {
    long panels = m->outputs / PANEL, tiles = pieces(s->rows, TILE_ROWS), self = omp_get_thread_num(), threads = omp_get_num_threads();
    long fitting = least(BLOCK_BYTES / (m->inputs * input_bytes(m->format)), MAX_BLOCK_ROWS) / TILE_ROWS;
    long blocks = pieces(tiles, fitting > 4 ? fitting : 4);
    for (long turn = 0; turn < least(threads, 1 + NEIGHBOURS); turn++) {
        long owner = (self + turn) % threads, start = panels * owner / threads, count = panels * (owner + 1) / threads - start;
        for (long task; (task = __atomic_fetch_add(&s->taken[owner].count, 1, __ATOMIC_RELAXED)) < blocks * count;) {
            long first = tiles * (task / count) / blocks * TILE_ROWS, end = least(tiles * (task / count + 1) / blocks * TILE_ROWS, s->rows);
            apply_panel(s, m, start + task % count, first, end - first, y, stride, mode);
        }
    }
#pragma omp barrier
    s->taken[self].count = 0;
}
