// Attention over pages of keys and values.
//
// A sheet is one page of one shared head in one layer: the panels of its keys, those of its values, and then the
// unit of each key and of each value. The cache's format is that of the values, FLOAT32 or WORDS: most of a softmax's
// weights are too small for 8 bits.

#define PAGE 128
#define MAX_QUERIES 48
#define MAX_HEAD 256
#define MAX_PARTS 4

INLINE long key_format(long format) { return is_whole(format) ? ROUNDED : format; }
INLINE long key_bytes(const Model *m) { return PAGE / PANEL * panel_bytes(m->cache_format, m->head_size); }
INLINE long value_bytes(const Model *m) { return m->head_size / PANEL * panel_bytes(m->cache_format, PAGE); }
long sheet_bytes(const Model *m) { return key_bytes(m) + value_bytes(m) + 2 * PAGE * sizeof(float); }

INLINE char *sheet_at(const Model *m, long page, long layer, long head) {
    return m->pool + ((page * m->depth + layer) * m->shared_heads + head) * sheet_bytes(m);
}

INLINE void remember(long format, const Model *m, char *sheet, long token, const float *key, const float *value) {
    char *values = sheet + key_bytes(m);
    float *units = (float *)(values + value_bytes(m)), unit = unit_of(format, value, m->head_size), inverse = 1 / unit;
    units[token] = put_column(key_format(format), sheet + token / PANEL * panel_bytes(format, m->head_size), token % PANEL, key, m->head_size);
    units[PAGE + token] = unit;
    for (long i = 0; i < m->head_size; i += PANEL, values += panel_bytes(format, PAGE))
        UNROLLED for (int column = 0; column < PANEL; column++) put_weight(format, values, token, column, value[i + column] * inverse);
}

// Each query's share of one part of the pages: the weighted values, then the largest score and the sum of weights.
INLINE float *partial(const Model *m, const Step *s, long row, long head, long part) {
    return s->partial + ((part * s->rows + row) * m->heads + head) * (m->head_size + 2);
}

// One query's softmax so far, and its largest score in the present page.
typedef struct {
    vec largest, sum, top;
} Running;

INLINE void hide(vec x[PAGE / LANES], long visible, float filler) {
    if (visible >= PAGE) return;
    UNROLLED for (int i = 0; i < PAGE / LANES; i++) x[i] = pick(lane_numbers() + i * LANES < (int)visible, x[i], splat(filler));
}

// Finish a query's scores for a page, of whose keys it sees only so many. Returns the largest.
INLINE vec score(long format, vec *scores, const vec *units, long visible) {
    vec x[PAGE / LANES], top = splat(-1e30f);
    UNROLLED for (int i = 0; i < PAGE / LANES; i++) x[i] = scores[i] * (is_whole(format) ? units[i] : splat(1));
    hide(x, visible, -INFINITY);
    UNROLLED for (int i = 0; i < PAGE / LANES; i++) top = larger(top, scores[i] = x[i]);
    return greatest(top);
}

// For WORDS, each value's unit goes into its weight, as a `share` of 16 bits. Returns the unit of the shares.
INLINE float share_out(const vec *units, long count, vec shares[PAGE / LANES]) {
    UNROLLED for (int i = 0; i < PAGE / LANES; i++) shares[i] = units[i];
    hide(shares, count, 0);
    float unit = largest_magnitude(shares, PAGE / LANES) / 32767;
    UNROLLED for (int i = 0; i < PAGE / LANES; i++) shares[i] *= 1 / unit;
    return unit;
}

// Turn a query's scores into a row of `weights` for the values, and fade what it has `mixed` so far to match.
// Whole weights are measured against the page's own largest, so that faint pages keep their precision.
INLINE void weigh(long format, const vec *scores, const vec *shares, float unit, Running *soft, vec *mixed, long size, Rows weights, long row) {
    vec largest = larger(soft->largest, soft->top), base = is_whole(format) ? soft->top : largest, sum = {0};
    vec lesser = exponential(-magnitude(soft->largest - soft->top), 0);
    vec fade = pick(soft->largest < largest, lesser, splat(1)), gain = pick(base < largest, lesser, splat(1));
    UNROLLED for (int i = 0; i < PAGE / LANES; i++) {
        vec weight = exponential(scores[i] - base, is_whole(format));
        char *to = weights.inputs + (i / GROUP_VECTORS * weights.count + row) * group_bytes(format);
        if (is_whole(format)) ((words *)to)[i % GROUP_VECTORS] = __builtin_convertvector((ivec)(weight * shares[i] + ROUNDER), words);
        else ((vec *)to)[i % GROUP_VECTORS] = weight;
        sum += weight;
    }
    for (long i = 0; i < size / LANES; i++) mixed[i] *= fade;
    weights.units[row] = unit * gain[0], soft->largest = largest, soft->sum = soft->sum * fade + sum * gain;
}

// All the queries of a span that use one shared head go through its pages together.
INLINE void attend(long format, const Model *m, const Step *s, long layer, const Span *span, long shared, long part, long parts) {
    long size = m->head_size, fellows = m->heads / m->shared_heads, rows = span->count * fellows;
    long length = span->start + span->count, pages = pieces(length, PAGE), end = pages * (part + 1) / parts;
    long key_panel = panel_bytes(format, size), value_panel = panel_bytes(format, PAGE);
    struct {
        float queries[MAX_QUERIES * MAX_HEAD], mixed[MAX_QUERIES * MAX_HEAD], scores[MAX_QUERIES * PAGE], weights[MAX_QUERIES * PAGE];
        float query_units[MAX_QUERIES * MAX_HEAD / GROUP], weight_units[MAX_QUERIES], excess[MAX_QUERIES];
        Running soft[MAX_QUERIES];
        long position[MAX_QUERIES];
    } __attribute__((aligned(64))) w;
    Rows queries = {(char *)w.queries, w.query_units, rows}, weights = {(char *)w.weights, w.weight_units, rows};
    for (long r = 0; r < rows; r++) {
        w.excess[r] = put_row(key_format(format), queries, r, s->wide + (span->row + r / fellows) * m->wide_stride + (shared * fellows + r % fellows) * size, size);
        w.soft[r] = (Running){.largest = splat(-1e30f)}, w.position[r] = span->start + r / fellows;
    }
    memset(w.mixed, 0, rows * size * sizeof(float));
    for (long page = pages * part / parts; page < end; page++) {
        const char *keys = sheet_at(m, s->pages[span->first_page + page], layer, shared), *values = keys + key_bytes(m);
        const char *units = values + value_bytes(m), *next = sheet_at(m, s->pages[span->first_page + least(page + 1, end - 1)], layer, shared);
        long count = least(PAGE, length - page * PAGE);
        if (is_whole(format))
            for (long at = 0; at < 2 * PAGE * sizeof(float); at += 64) __builtin_prefetch(units + at);
        for (long r = 0; r < rows; r++)
            UNROLLED for (int i = 0; i < PAGE / LANES; i++) ((vec *)(w.scores + r * PAGE))[i] = splat(-w.excess[r]);
        // The values are fetched while the keys are read, and the next page's keys while the values are.
        for (long p = 0; p < pieces(count, PANEL); p++)
            multiply(key_format(format), queries, 0, rows, keys + p * key_panel, pieces(size, GROUP), values + p * key_panel, w.scores + p * PANEL, PAGE);
        for (long r = 0; r < rows; r++)
            w.soft[r].top = score(format, (vec *)(w.scores + r * PAGE), (const vec *)units, w.position[r] + 1 - page * PAGE);
        vec shares[PAGE / LANES];
        float unit = is_whole(format) ? share_out((const vec *)units + PAGE / LANES, count, shares) : 1;
        for (long r = 0; r < rows; r++)
            weigh(format, (vec *)(w.scores + r * PAGE), shares, unit, w.soft + r, (vec *)(w.mixed + r * size), size, weights, r);
        for (long p = 0; p < size / PANEL; p++)
            multiply(format, weights, 0, rows, values + p * value_panel, pieces(count, GROUP), next + p * value_panel, w.mixed + p * PANEL, size);
    }
    for (long r = 0; r < rows; r++) {
        float *to = partial(m, s, span->row + r / fellows, shared * fellows + r % fellows, part);
        for (long i = 0; i < size / LANES; i++) ((vec *)to)[i] = ((vec *)(w.mixed + r * size))[i];
        to[size] = w.soft[r].largest[0], to[size + 1] = total(w.soft[r].sum)[0];
    }
}

static void join_parts(const Model *m, const Step *s, long row, long head, long parts, vec *y) {
    long size = m->head_size;
    vec largest = splat(-INFINITY);
    float sum = 0;
    for (long part = 0; part < parts; part++) largest[part] = partial(m, s, row, head, part)[size];
    vec weights = exponential(largest - greatest(largest), 0);
    for (long part = 0; part < parts; part++) sum += weights[part] * partial(m, s, row, head, part)[size + 1];
    weights /= sum;
    for (long i = 0; i < size / LANES; i++) {
        y[i] = splat(0);
        for (long part = 0; part < parts; part++) y[i] += weights[part] * ((const vec *)partial(m, s, row, head, part))[i];
    }
}

// The queries are in `wide`, and the result is fed to the layer's output matrix.
// With few spans, each one's pages are cut into parts so that every thread has work. Tasks for one head follow each
// other, so a page that several sequences share comes from memory once.
static void attention(const Model *m, const Step *s, long layer) {
    long size = m->head_size, tasks = s->span_count * m->shared_heads, parts = least(pieces(4 * s->threads, tasks), MAX_PARTS);
    parts += parts == 3;
#pragma omp for schedule(dynamic)
    for (long task = 0; task < tasks * parts; task++) {
        const Span *span = s->spans + task / parts % s->span_count;
        long shared = task / parts / s->span_count;
        if (m->cache_format == WORDS) attend(WORDS, m, s, layer, span, shared, task % parts, parts);
        else attend(FLOAT32, m, s, layer, span, shared, task % parts, parts);
    }
#pragma omp for schedule(static)
    for (long row = 0; row < s->rows; row++) {
        float y[m->heads * size];
        for (long head = 0; head < m->heads; head++) join_parts(m, s, row, head, parts, (vec *)(y + head * size));
        feed(s, &m->layers[layer].out, row, y);
    }
}
