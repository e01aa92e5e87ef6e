// One step of a Llama-style decoder on a CPU, for a batch of sequences of any lengths.
//
// Weights and the cache may be stored in fewer bits, and are widened in registers. All arithmetic is float32,
// except that INT8 weights are multiplied as integers with inputs rounded to 16 bits.
// One tile routine serves the linear layers and both products of attention: its right-hand side is always a
// panel, PANEL columns wide and stored row after row. Weights are packed into panels once; keys are written
// into panels of PANEL tokens; the rows of the values are panels as they stand.
//
// kernel.py mirrors the structs, and panels.py the storage formats.

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#define PANEL (2 * LANES)
#define TILE_ROWS 6     // Twelve accumulators: all that fit in sixteen registers.
#define BLOCK_ROWS 48   // Rows that share one pass over a panel.
#define KEY_CHUNK 64    // Keys in one round of the running softmax.
#define MAX_HEAD 256
#define MAX_PARTS 4
#define READ_AHEAD 8192 // Bytes.
#define INLINE static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t hvec __attribute__((vector_size(4 * LANES)));
typedef int16_t half_t __attribute__((may_alias));
typedef int32_t levels_t __attribute__((may_alias));

// What a tile prefetches: `pace` bytes for each row that it reads.
typedef struct {
    const char *at;
    long pace;
} Ahead;

enum { INT8 = 1, BFLOAT16 = 2, FLOAT32 = 4 }; // A format is its size in bytes.
enum { STORE, ADD, GATE };

typedef struct {
    const char *panels;
    const float *scale, *bias; // Either may be null.
    long format, inputs, outputs;
    double gain; // Multiplies the result. Folded into the weights, it would keep them from fitting 16 bits.
} Matrix;

typedef struct {
    const float *attention_norm, *query_norm, *key_norm, *mlp_norm;
    Matrix qkv, out, gate_up, down;
} Layer;

typedef struct {
    const Layer *layers;
    const float *norm;
    Matrix head;
    long depth, width, heads, shared_heads, head_size, cache_format;
    double epsilon, attention_scale;
} Model;

// `count` tokens of one sequence, from position `start`. They are the step's rows from `row` on.
typedef struct {
    char *cache; // [layer][keys, values][head][capacity * head_size]
    long capacity, start, count, row;
} Span;

typedef struct {
    const Span *spans; // Short enough that each one's queries for a shared head fit one block.
    const long *wanted;
    const float *cos, *sin;
    float *hidden, *normed, *wide, *partial, *levels, *units, *logits;
    long span_count, rows, wanted_count, threads;
} Step;

long lanes(void) { return LANES; }
long block_rows(void) { return BLOCK_ROWS; }
long max_parts(void) { return MAX_PARTS; }

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE vec pick(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec splat(float x) { return x - (vec){0}; }

INLINE float greatest(vec x) {
#pragma GCC unroll 16
    for (int width = LANES / 2; width; width /= 2) {
        vec other;
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) other[i] = x[i ^ width];
        x = pick(other > x, other, x);
    }
    return x[0];
}

// Within about one unit in the last place; 0 below -60, which keeps later products clear of subnormals.
INLINE vec exponential(vec x) {
    ivec vanishes = x < -60.f;
    x = pick(vanishes, splat(0), pick(x > 80.f, splat(80.f), x));
    vec shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec p = 1.f + r * (1.f + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))))));
    return (vec)(((ivec)p + ((ivec)shifted << 23)) & ~vanishes);
}

// In each lane, add two products of 16-bit integers.
INLINE ivec add_products(ivec sum, ivec a, ivec b) {
#if LANES == 16 && defined(__AVX512VNNI__)
    return (ivec)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif LANES == 16
    return sum + (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
    return sum + (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// out[r] = sum over k of a[r][k] * (row k of the panel). With INT8, each a[r][k] is a pair of 16-bit levels,
// and each row of the panel holds the weights for both.
INLINE void tile_of(int rows, int format, const float *a, long stride, const char *b, long pitch, long depth, Ahead ahead, vec out[][2]) {
    vec sum[TILE_ROWS][2] = {0};
    ivec whole[TILE_ROWS][2] = {0};
#pragma GCC unroll 2
    for (long k = 0; k < depth; k++) {
        __builtin_prefetch(ahead.at + k * ahead.pace, 0, 2);
        if (format == FLOAT32 && LANES == 16) __builtin_prefetch(ahead.at + k * ahead.pace + 64, 0, 2);
        ivec word = *(const ivec *)(b + k * pitch), low, high;
        if (format == FLOAT32) low = word, high = ((const ivec *)(b + k * pitch))[1];
        else if (format == BFLOAT16) low = word << 16, high = word & -0x10000;
        else low = (ivec)((hvec)word << 8 >> 8), high = (ivec)((hvec)word >> 8);
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) {
            if (format == INT8) {
                ivec pair = (ivec){0} + ((const levels_t *)a)[r * stride + k];
                whole[r][0] = add_products(whole[r][0], pair, low), whole[r][1] = add_products(whole[r][1], pair, high);
            } else {
                sum[r][0] += a[r * stride + k] * (vec)low, sum[r][1] += a[r * stride + k] * (vec)high;
            }
        }
    }
#pragma GCC unroll 12
    for (int i = 0; i < 2 * rows; i++) out[i / 2][i % 2] = format == INT8 ? __builtin_convertvector(whole[i / 2][i % 2], vec) : sum[i / 2][i % 2];
}

// One copy of the loop for each number of rows and each format, so that the sums stay in registers.
static void tile(long rows, long format, const float *a, long stride, const char *b, long pitch, long depth, Ahead ahead, vec out[][2]) {
#define CASE(r, f) case 8 * r + f: tile_of(r, f, a, stride, b, pitch, depth, ahead, out); break;
#define CASES(f) CASE(1, f) CASE(2, f) CASE(3, f) CASE(4, f) CASE(5, f) CASE(6, f)
    switch (8 * rows + format) { CASES(INT8) CASES(BFLOAT16) CASES(FLOAT32) }
}

// The `tiles` tiles that go over one panel each fetch their share of the next, so memory never waits for arithmetic.
INLINE Ahead share(const char *next, long pitch, long depth, long tile, long tiles) {
    long pace = (pitch + tiles - 1) / tiles;
    return (Ahead){next + tile * pace * depth, pace};
}

// Round each row to 16-bit levels of a unit of its own, large enough that no sum of products can overflow.
static void round_rows(const Step *s, const float *x, long rows, long size) {
#pragma omp for schedule(static)
    for (long row = 0; row < rows; row++) {
        const float *from = x + row * size;
        half_t *to = (half_t *)s->levels + row * size;
        float most = 1e-20f, total = 0;
#pragma omp simd reduction(max : most) reduction(+ : total)
        for (long i = 0; i < size; i++) most = fabsf(from[i]) > most ? fabsf(from[i]) : most, total += fabsf(from[i]);
        float unit = s->units[row] = fmaxf(most / 32000, total / 16e6f), inverse = 1 / unit;
        for (long i = 0; i < size; i++) to[i] = (int32_t)(from[i] * inverse + copysignf(0.5f, from[i]));
    }
}

// With GATE, a panel's first half is the gate and its second the value: y = silu(gate) * value.
static void linear(const Step *s, const Matrix *m, const float *x, long rows, float *y, int mode) {
    long panels = m->outputs / PANEL, depth = m->inputs, pitch = PANEL * m->format;
    if (m->format == INT8) round_rows(s, x, rows, depth), x = s->levels, depth /= 2, pitch *= 2;
    for (long block = 0, blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS; block < blocks; block++) {
        long first = rows * block / blocks, height = rows * (block + 1) / blocks - first, tiles = (height + TILE_ROWS - 1) / TILE_ROWS;
#pragma omp for schedule(static) nowait
        for (long p = 0; p < panels; p++) {
            const char *panel = m->panels + p * depth * pitch, *next = panel + (tiles == 1 ? READ_AHEAD : depth * pitch);
            for (long t = 0; t < tiles; t++) {
                vec out[TILE_ROWS][2];
                long row = first + height * t / tiles, count = first + height * (t + 1) / tiles - row;
                tile(count, m->format, x + row * depth, depth, panel, pitch, depth, share(next, pitch, depth, t, tiles), out);
                for (long r = 0; r < count; r++) {
                    for (int half = 0; half < 2; half++) {
                        if (m->scale) out[r][half] *= ((const vec *)m->scale)[2 * p + half] * s->units[row + r];
                        if (m->bias) out[r][half] += ((const vec *)m->bias)[2 * p + half];
                        out[r][half] *= (float)m->gain;
                    }
                    vec *to = (vec *)y + ((row + r) * panels + p) * (mode == GATE ? 1 : 2);
                    if (mode == GATE) to[0] = out[r][0] / (1.f + exponential(-out[r][0])) * out[r][1];
                    else if (mode == ADD) to[0] += out[r][0], to[1] += out[r][1];
                    else to[0] = out[r][0], to[1] = out[r][1];
                }
            }
        }
    }
#pragma omp barrier
}

static void normalize(const float *x, const float *weight, long size, float epsilon, float *y) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long i = 0; i < size; i++) squares += x[i] * x[i];
    float factor = 1 / sqrtf(squares / size + epsilon);
    for (long i = 0; i < size; i++) y[i] = x[i] * factor * weight[i];
}

static void normalize_rows(const Model *m, const Step *s, const float *weight, const long *chosen, long count) {
#pragma omp for schedule(static)
    for (long i = 0; i < count; i++)
        normalize(s->hidden + (chosen ? chosen[i] : i) * m->width, weight, m->width, m->epsilon, s->normed + i * m->width);
}

INLINE char *cached(const Model *m, const Span *span, long layer, long values, long head) {
    return span->cache + ((2 * layer + values) * m->shared_heads + head) * span->capacity * m->head_size * m->cache_format;
}

// Set one column of a panel's row.
INLINE void put(char *panels, long format, long row, long column, float value) {
    if (format == FLOAT32) {
        ((float *)panels)[row * PANEL + column] = value;
    } else {
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        ((uint16_t *)panels)[row * PANEL + column % LANES * 2 + column / LANES] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

// Apply RoPE to the queries and keys in `wide`, and add the keys and values to the cache.
static void rotate_and_store(const Model *m, const Step *s, long layer) {
    const Layer *l = m->layers + layer;
    long size = m->head_size, half = size / 2;
#pragma omp for schedule(static)
    for (long index = 0; index < s->span_count; index++) {
        const Span *span = s->spans + index;
        for (long token = 0; token < span->count; token++) {
            long row = span->row + token, position = span->start + token;
            const float *cos = s->cos + row * size, *sin = s->sin + row * size;
            float *x = s->wide + row * l->qkv.outputs;
            for (long head = 0; head < m->heads + m->shared_heads; head++, x += size) {
                const float *norm = head < m->heads ? l->query_norm : l->key_norm;
                if (norm) normalize(x, norm, size, m->epsilon, x);
                for (long i = 0; i < half; i++) {
                    float first = x[i], second = x[half + i];
                    x[i] = first * cos[i] - second * sin[i];
                    x[half + i] = second * cos[i] + first * sin[i];
                }
                if (head < m->heads) continue;
                char *keys = cached(m, span, layer, 0, head - m->heads), *values = cached(m, span, layer, 1, head - m->heads);
                for (long i = 0; i < size; i++) {
                    put(keys, m->cache_format, position / PANEL * size + i, position % PANEL, x[i]);
                    put(values, m->cache_format, (position * size + i) / PANEL, i % PANEL, x[m->shared_heads * size + i]);
                }
            }
        }
    }
}

// Each query's share of one part of the keys: the weighted values, then the largest score and the sum of weights.
INLINE float *partial(const Model *m, const Step *s, long row, long head, long part) {
    return s->partial + ((part * s->rows + row) * m->heads + head) * (m->head_size + 2);
}

// All the queries of a span that use one shared head go through its keys and values together.
static void attend(const Model *m, const Step *s, long layer, const Span *span, long shared, long part, long parts) {
    long size = m->head_size, group = m->heads / m->shared_heads, rows = span->count * group, format = m->cache_format;
    long length = span->start + span->count, chunks = (length + KEY_CHUNK - 1) / KEY_CHUNK;
    long pitch = PANEL * format, chunk_bytes = KEY_CHUNK * size * format, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    const char *keys = cached(m, span, layer, 0, shared), *values = cached(m, span, layer, 1, shared);
    float queries[BLOCK_ROWS * MAX_HEAD], mixed[BLOCK_ROWS * MAX_HEAD], largest[BLOCK_ROWS], scale = m->attention_scale;
    vec totals[BLOCK_ROWS], scores[TILE_ROWS][KEY_CHUNK / LANES], out[TILE_ROWS][2];
    for (long r = 0; r < rows; r++) {
        const float *query = s->wide + (span->row + r / group) * m->layers[layer].qkv.outputs + (shared * group + r % group) * size;
        for (long i = 0; i < size; i++) queries[r * size + i] = query[i] * scale, mixed[r * size + i] = 0;
        largest[r] = -1e30f, totals[r] = splat(0);
    }
    for (long chunk = chunks * part / parts; chunk < chunks * (part + 1) / parts; chunk++) {
        long first = chunk * KEY_CHUNK, count = least(KEY_CHUNK, length - first);
        for (long row = 0; row < rows; row += TILE_ROWS) {
            long height = least(TILE_ROWS, rows - row), t = row / TILE_ROWS;
            for (long key = 0; key < count; key += PANEL) {
                const char *panel = keys + (first + key) * size * format;
                tile(height, format, queries + row * size, size, panel, pitch, size, share(panel + chunk_bytes, pitch, size, t, tiles), out);
                for (long r = 0; r < height; r++) scores[r][key / LANES] = out[r][0], scores[r][key / LANES + 1] = out[r][1];
            }
            for (long r = row; r < row + height; r++) {
                vec *score = scores[r - row], top = splat(-INFINITY);
                long visible = span->start + r / group + 1 - first;
                for (long key = visible < 0 ? 0 : visible; key < KEY_CHUNK; key++) ((float *)score)[key] = -INFINITY;
                for (int i = 0; i < KEY_CHUNK / LANES; i++) top = pick(score[i] > top, score[i], top);
                float most = greatest(pick(top > largest[r], top, splat(largest[r])));
                if (most > largest[r]) {
                    vec fade = exponential(splat(largest[r] - most));
                    for (long i = 0; i < size / LANES; i++) ((vec *)(mixed + r * size))[i] *= fade;
                    totals[r] *= fade, largest[r] = most;
                }
                for (int i = 0; i < KEY_CHUNK / LANES; i++) totals[r] += score[i] = exponential(score[i] - most);
            }
            for (long column = 0; column < size; column += PANEL) {
                Ahead ahead = share(values + (chunk + 1) * chunk_bytes + column * KEY_CHUNK * format, pitch, KEY_CHUNK, t, tiles);
                tile(height, format, (float *)scores, KEY_CHUNK, values + (first * size + column) * format, size * format, count, ahead, out);
                for (long r = 0; r < height; r++) {
                    vec *to = (vec *)(mixed + (row + r) * size + column);
                    to[0] += out[r][0], to[1] += out[r][1];
                }
            }
        }
    }
    for (long r = 0; r < rows; r++) {
        float *to = partial(m, s, span->row + r / group, shared * group + r % group, part), total = 0;
        for (int i = 0; i < LANES; i++) total += totals[r][i];
        memcpy(to, mixed + r * size, size * sizeof *to);
        to[size] = largest[r], to[size + 1] = total;
    }
}

// With few spans, each one's keys are cut into parts so that every thread has work. The result is in `normed`.
static void attention(const Model *m, const Step *s, long layer) {
    long size = m->head_size, tasks = s->span_count * m->shared_heads;
    long parts = least((4 * s->threads + tasks - 1) / tasks, MAX_PARTS);
    parts += parts == 3;
#pragma omp for schedule(dynamic)
    for (long task = 0; task < tasks * parts; task++) {
        long index = task / parts;
        attend(m, s, layer, s->spans + index % s->span_count, index / s->span_count, task % parts, parts);
    }
#pragma omp for schedule(static)
    for (long index = 0; index < s->rows * m->heads; index++) {
        long row = index / m->heads, head = index % m->heads;
        float *y = s->normed + index * size, most = -INFINITY, total = 0;
        for (long part = 0; part < parts; part++) most = fmaxf(most, partial(m, s, row, head, part)[size]);
        memset(y, 0, size * sizeof *y);
        for (long part = 0; part < parts; part++) {
            const float *x = partial(m, s, row, head, part);
            float weight = exponential(splat(x[size] - most))[0];
            for (long i = 0; i < size; i++) y[i] += weight * x[i];
            total += weight * x[size + 1];
        }
        for (long i = 0; i < size; i++) y[i] /= total;
    }
}

void forward(const Model *m, const Step *s) {
#pragma omp parallel num_threads(s->threads)
    {
        for (long layer = 0; layer < m->depth; layer++) {
            const Layer *l = m->layers + layer;
            normalize_rows(m, s, l->attention_norm, 0, s->rows);
            linear(s, &l->qkv, s->normed, s->rows, s->wide, STORE);
            rotate_and_store(m, s, layer);
            // Of the last layer, only the keys and values matter unless logits are wanted.
            if (layer == m->depth - 1 && !s->wanted_count) break;
            attention(m, s, layer);
            linear(s, &l->out, s->normed, s->rows, s->hidden, ADD);
            normalize_rows(m, s, l->mlp_norm, 0, s->rows);
            linear(s, &l->gate_up, s->normed, s->rows, s->wide, GATE);
            linear(s, &l->down, s->wide, s->rows, s->hidden, ADD);
        }
        normalize_rows(m, s, m->norm, s->wanted, s->wanted_count);
        linear(s, &m->head, s->normed, s->wanted_count, s->logits, STORE);
    }
}
