// What the kernel is given. kernel.py mirrors these structs.

typedef struct {
    char *panels;
    float *units;
    const float *bias; // It may be null.
    long format, inputs, outputs;
    double gain; // Multiplies the result. Folded into the weights, it would keep them from fitting 16 bits.
} Matrix;

typedef struct {
    const float *attention_norm, *query_norm, *key_norm, *mlp_norm;
    Matrix qkv, out, gate_up, down;
} Layer;

typedef struct {
    const Layer *layers;
    const float *norm, *frequencies;
    char *pool; // [page][layer][shared head], each a `sheet_bytes` long.
    Matrix head;
    long depth, width, heads, shared_heads, head_size, cache_format;
    long hidden_stride, wide_stride; // Rows a power of two apart would compete for one place in the processor's caches.
    double epsilon, attention_scale, rotation_gain;
} Model;

// `count` tokens of one sequence, from position `start`, which are the step's rows from `row` on. The sequence's
// pages begin at `first_page` of the step's. Its queries for one shared head are at most MAX_QUERIES.
typedef struct {
    long first_page, start, count, row;
} Span;

// How many of one thread's tasks have been taken. It has its cache lines to itself.
typedef struct {
    long count;
} __attribute__((aligned(128))) Tally;

// `last_spans` are those of the `wanted` rows alone. Everything from `turns` on is room to work in.
typedef struct {
    const Span *spans, *last_spans;
    const long *pages, *wanted;
    float *hidden, *logits, *turns, *wide, *partial, *inputs, *units, *excess;
    long span_count, last_span_count, rows, wanted_count, threads;
    Tally *taken;
} Step;
