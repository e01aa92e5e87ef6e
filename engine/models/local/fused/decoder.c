// One step of a Llama-style decoder on a CPU, for a batch of sequences of any lengths.
// Each header builds on those before it. Every thread runs `forward`, and they share out each loop in it.

#include <omp.h>

#include "vectors.h"
#include "runs.h"
#include "formats.h"
#include "tiles.h"
#include "layout.h"
#include "linear.h"
#include "attention.h"

long lanes(void) { return LANES; }
long group(void) { return GROUP; }
long page_tokens(void) { return PAGE; }
long max_queries(void) { return MAX_QUERIES; }
long max_head(void) { return MAX_HEAD; }
long max_parts(void) { return MAX_PARTS; }
long cache_format(long rounded) { return rounded ? WORDS : FLOAT32; }

static void normalize(const float *x, const float *weight, long size, float epsilon, float *y) {
    vec squares = {0};
    for (long i = 0; i < size / LANES; i++) squares += ((const vec *)x)[i] * ((const vec *)x)[i];
    float factor = 1 / sqrtf(total(squares)[0] / size + epsilon);
    for (long i = 0; i < size / LANES; i++) ((vec *)y)[i] = ((const vec *)x)[i] * factor * ((const vec *)weight)[i];
}

static void feed_normalized(const Model *m, const Step *s, const float *weight, const Matrix *matrix) {
#pragma omp for schedule(static)
    for (long row = 0; row < s->rows; row++) {
        float y[m->width];
        normalize(s->hidden + row * m->hidden_stride, weight, m->width, m->epsilon, y);
        feed(s, matrix, row, y);
    }
}

// For each row, the cosines of RoPE's angles and then their sines.
static void find_turns(const Model *m, const Step *s) {
    long half = m->head_size / 2;
#pragma omp for schedule(static, 1) nowait
    for (const Span *span = s->spans; span < s->spans + s->span_count; span++) {
        for (long token = 0; token < span->count; token++) {
            float *to = s->turns + (span->row + token) * m->head_size;
            for (long i = 0; i < half; i++) {
                float angle = (float)(span->start + token) * m->frequencies[i];
                to[i] = cosf(angle) * m->rotation_gain, to[half + i] = sinf(angle) * m->rotation_gain;
            }
        }
    }
}

static void rotate(const Model *m, float *x, const float *norm, const float *turns, float scale) {
    long half = m->head_size / 2 / LANES;
    if (norm) normalize(x, norm, m->head_size, m->epsilon, x);
    for (long i = 0; i < half; i++) {
        vec first = ((vec *)x)[i], second = ((vec *)x)[half + i], cos = ((const vec *)turns)[i], sin = ((const vec *)turns)[half + i];
        ((vec *)x)[i] = (first * cos - second * sin) * scale, ((vec *)x)[half + i] = (second * cos + first * sin) * scale;
    }
}

// Apply RoPE to the queries and keys in `wide`, and add the keys and values to the cache.
static void rotate_and_store(const Model *m, const Step *s, long layer) {
    const Layer *l = m->layers + layer;
    long size = m->head_size, fellows = m->heads / m->shared_heads;
#pragma omp for schedule(static)
    for (long task = 0; task < m->shared_heads * s->span_count; task++) {
        const Span *span = s->spans + task % s->span_count;
        long shared = task / s->span_count;
        for (long row = span->row, position = span->start; row < span->row + span->count; row++, position++) {
            float *x = s->wide + row * m->wide_stride, *key = x + (m->heads + shared) * size, *turns = s->turns + row * size;
            for (long i = 0; i < fellows; i++) rotate(m, x + (shared * fellows + i) * size, l->query_norm, turns, m->attention_scale);
            rotate(m, key, l->key_norm, turns, 1);
            char *sheet = sheet_at(m, s->pages[span->first_page + position / PAGE], layer, shared);
            if (m->cache_format == WORDS) remember(WORDS, m, sheet, position % PAGE, key, key + m->shared_heads * size);
            else remember(FLOAT32, m, sheet, position % PAGE, key, key + m->shared_heads * size);
        }
    }
}

// Once the last layer has its keys and values, only the rows whose logits are wanted go on.
static void keep_wanted(const Model *m, Step *s) {
    long narrow = m->hidden_stride, wide = m->wide_stride;
#pragma omp single
    for (long i = 0; i < s->wanted_count; i++) {
        memmove(s->hidden + i * narrow, s->hidden + s->wanted[i] * narrow, narrow * sizeof(float));
        memmove(s->wide + i * wide, s->wide + s->wanted[i] * wide, wide * sizeof(float));
    }
    s->spans = s->last_spans, s->span_count = s->last_span_count, s->rows = s->wanted_count;
}

static void run(const Model *m, Step *s) {
    find_turns(m, s);
    for (long layer = 0; layer < m->depth; layer++) {
        const Layer *l = m->layers + layer;
        feed_normalized(m, s, l->attention_norm, &l->qkv);
        linear(s, &l->qkv, s->wide, m->wide_stride, STORE);
        rotate_and_store(m, s, layer);
        if (layer == m->depth - 1) keep_wanted(m, s);
        if (!s->rows) return;
        attention(m, s, layer);
        linear(s, &l->out, s->hidden, m->hidden_stride, ADD);
        feed_normalized(m, s, l->mlp_norm, &l->gate_up);
        linear(s, &l->gate_up, s->wide, m->wide_stride, GATE);
#pragma omp for schedule(static)
        for (long row = 0; row < s->rows; row++) feed(s, &l->down, row, s->wide + row * m->wide_stride);
        linear(s, &l->down, s->hidden, m->hidden_stride, ADD);
    }
    feed_normalized(m, s, m->norm, &m->head);
    linear(s, &m->head, s->logits, m->head.outputs, STORE);
}

void forward(const Model *m, const Step *s) {
    Tally taken[s->threads];
    memset(taken, 0, sizeof taken);
#pragma omp parallel num_threads(s->threads)
    {
        Step own = *s;
        own.taken = taken;
        run(m, &own);
    }
}
