// The gathered ids' contract, for CPUs. native_gathered.py calls these functions, and gathered_contract.py explains them.
//
// A thread takes a token at a time, and every sum has a fixed order.

#include "native_kernels.c"

#define EACH_TOKEN _Pragma("omp parallel for num_threads(tokens->threads) schedule(dynamic, 4)")

// In the order of CHECKS, BUCKET_DIVERGENCES and RESTS.
enum { TOP_IDS, FIRST_OFFSET, LAST_OFFSET, OFFSETS, KEEP_IDS, IDS, LABEL, MASS, REPEAT, CHECKS };
enum { REVERSE_KL, FORWARD_KL, JSD };
enum { TAIL, RENORMALIZE, TRUNCATE, SAMPLED };

// ---- Arguments. Each struct has a twin in native_gathered.py.

typedef struct {
    int64_t rows, inner;     // the logits' rows are [rows / inner, inner]
    int64_t per_token, top;  // a token's picks, and those of them that are a top-k reference's
    int64_t start, columns, vocab_size, threads;
    const bool *live;
    const int64_t *labels;
    const float *inverse_temperature;
    const double *ref_logprobs;
    int32_t *picks;
    bool *in_set;
    int64_t *spans;
    int32_t *set_ids;
    double softcap, ref_softcap, beta;
} Tokens;

typedef struct {
    const int64_t *picks;
    const void *keep_ids;
    const int64_t *keep_offsets;
    int32_t *marks;  // zeros [threads, vocab_size]
    double *culprits;
    int64_t count, id_size;  // of keep_ids
    double most_mass;
} Given;

typedef struct {
    const int64_t *rows;
    int64_t hidden_size;
} Head;

typedef struct {
    const float *picked;
    const float *maximum, *log_total, *entropy;  // of the tokens in the last bucket
    int64_t divergence, rest;
    double floor, lost_tail, rounding;
} Buckets;

typedef struct {
    float *logprobs, *entropy, *kl;
    double *normalizer;
} BucketScores;

typedef struct {
    float *picked, *entropy, *normalizer;
} BucketGrads;

typedef struct {
    const float *logprobs, *entropy, *kl, *normalizer;
} Upstream;

// ---- Arranging. An id's mark is 1 more than its slot among the picks, or past those once the keep set has had it.

static void arrange_picks(const Tokens *tokens, const Given *given, int32_t *marks, double *culprits, int64_t row) {
    const int64_t top = tokens->top;
    double mass = 0;
    for (int64_t slot = 0; slot < tokens->per_token; slot++) {
        const int64_t place = row * tokens->per_token + slot;
        const int64_t id = tokens->live[row] ? given->picks[place] : -1;
        tokens->picks[place] = -1;
        tokens->in_set[place] = false;
        if (id < 0 || id >= tokens->vocab_size) {
            if (id != -1 && slot != top) culprits[slot < top ? TOP_IDS : IDS] = id;
        } else if (!marks[id]) {
            marks[id] = slot + 1;
            tokens->picks[place] = id;
            if (slot < top) mass += exp(tokens->ref_logprobs[row * top + slot]);
        } else if (slot < top && tokens->ref_logprobs[row * top + slot] != tokens->ref_logprobs[row * top + marks[id] - 1]) {
            culprits[REPEAT] = id;
        }
    }
    if (!(mass <= given->most_mass)) culprits[MASS] = mass;
}

INLINE int64_t clamped(int64_t value, int64_t least, int64_t most) {
    return value < least ? least : value > most ? most : value;
}

INLINE int64_t keep_id(const Given *given, int64_t place) {
    return given->id_size == 4 ? ((const int32_t *)given->keep_ids)[place] : ((const int64_t *)given->keep_ids)[place];
}

static void arrange_set(const Tokens *tokens, const Given *given, int32_t *marks, double *culprits, int64_t row) {
    const int64_t *offsets = given->keep_offsets + row;
    if (row == 0 && offsets[0] != 0) culprits[FIRST_OFFSET] = offsets[0];
    if (row == tokens->rows - 1 && offsets[1] != given->count) culprits[LAST_OFFSET] = offsets[1];
    if (offsets[1] < offsets[0]) culprits[OFFSETS] = offsets[1];
    const int64_t begin = clamped(offsets[0], 0, given->count);
    const int64_t end = clamped(offsets[1], begin, given->count);
    const int64_t live_end = tokens->live[row] ? end : begin;
    tokens->spans[2 * row] = begin;
    tokens->spans[2 * row + 1] = live_end;

    bool has_label = false;
    for (int64_t place = begin; place < live_end; place++) {
        const int64_t id = keep_id(given, place);
        int32_t arranged = -1;
        has_label |= id == tokens->labels[row];
        if (id < 0 || id >= tokens->vocab_size) {
            culprits[KEEP_IDS] = id;
        } else if (!marks[id]) {
            marks[id] = tokens->per_token + 1;
            arranged = id;
        } else if (marks[id] <= tokens->per_token) {
            tokens->in_set[row * tokens->per_token + marks[id] - 1] = true;
        }
        tokens->set_ids[place] = arranged;
    }
    for (int64_t place = live_end; place < end; place++) tokens->set_ids[place] = -1;
    if (live_end > begin && !has_label) culprits[LABEL] = tokens->labels[row];
    for (int64_t place = begin; place < live_end; place++) {
        const int64_t id = keep_id(given, place);
        if (id >= 0 && id < tokens->vocab_size) marks[id] = 0;
    }
}

void arrange_ids(const Tokens *tokens, const Given *given) {
#pragma omp parallel for num_threads(tokens->threads)
    for (int64_t part = 0; part < tokens->threads; part++) {
        int32_t *marks = given->marks + part * tokens->vocab_size;
        const int64_t end = (part + 1) * tokens->rows / tokens->threads;
        for (int64_t row = part * tokens->rows / tokens->threads; row < end; row++) {
            double culprits[CHECKS];
            for (int check = 0; check < CHECKS; check++) culprits[check] = -INFINITY;
            arrange_picks(tokens, given, marks, culprits, row);
            tokens->spans[2 * row] = tokens->spans[2 * row + 1] = 0;
            if (given->keep_offsets) arrange_set(tokens, given, marks, culprits, row);
            for (int64_t place = row * tokens->per_token; place < (row + 1) * tokens->per_token; place++) {
                if (tokens->picks[place] >= 0) marks[tokens->picks[place]] = 0;
            }
            for (int check = 0; check < CHECKS; check++) given->culprits[check * tokens->rows + row] = culprits[check];
        }
    }
}

// ---- A token's entries

typedef struct {
    int64_t place, column;
    bool present, in_set, is_label;
} Entry;

INLINE int64_t entry_count(const Tokens *tokens, int64_t row) {
    return tokens->per_token + tokens->spans[2 * row + 1] - tokens->spans[2 * row];
}

INLINE Entry entry_at(const Tokens *tokens, int64_t row, int64_t slot) {
    const bool is_pick = slot < tokens->per_token;
    const int64_t index = is_pick ? row * tokens->per_token + slot : tokens->spans[2 * row] + slot - tokens->per_token;
    const int64_t id = is_pick ? tokens->picks[index] : tokens->set_ids[index];
    const int64_t column = id - tokens->start;
    const bool present = tokens->live[row] && column >= 0 && column < tokens->columns;
    return (Entry){
        .place = is_pick ? index : tokens->rows * tokens->per_token + index,
        .column = column,
        .present = present,
        .in_set = present && (!is_pick || tokens->in_set[index]),
        .is_label = is_pick && id == tokens->labels[row],
    };
}

INLINE Row row_at(const Matrix *matrix, int64_t row, int64_t inner) {
    return row_of(matrix, &(Shard){.inner = inner}, row);
}

INLINE float load_one(Row row, int64_t column) {
    const char *source = row.data + column * row.stride;
    if (row.dtype == FP32) return *(const float *)source;
    return row.dtype == BF16 ? from_bf16(*(const uint16_t *)source) : from_fp16(*(const uint16_t *)source);
}

INLINE void store_one(Row row, int64_t column, float value) {
    char *target = row.data + column * row.stride;
    if (row.dtype == FP32) {
        *(float *)target = value;
    } else {
        *(uint16_t *)target = row.dtype == BF16 ? to_bf16(value) : to_fp16(value);
    }
}

void read_entries(const Tokens *tokens, const Matrix *logits, float *values) {
    EACH_TOKEN
    for (int64_t row = 0; row < tokens->rows; row++) {
        const Row source = row_at(logits, row, tokens->inner);
        for (int64_t slot = 0, count = entry_count(tokens, row); slot < count; slot++) {
            const Entry entry = entry_at(tokens, row, slot);
            values[entry.place] = entry.present ? load_one(source, entry.column) : 0;
        }
    }
}

void write_entries(const Tokens *tokens, const Matrix *out, const float *values) {
    EACH_TOKEN
    for (int64_t row = 0; row < tokens->rows; row++) {
        const Row target = row_at(out, row, tokens->inner);
        for (int64_t slot = 0, count = entry_count(tokens, row); slot < count; slot++) {
            const Entry entry = entry_at(tokens, row, slot);
            if (entry.present) store_one(target, entry.column, values[entry.place]);
        }
    }
}

// Loads the capped values of the entries from `begin` on, and fills the last group of lanes with -inf.
static void load_entries(
    float *block, const Tokens *tokens, const float *values, float softcap, int64_t row, int64_t begin, int length
) {
    for (int i = 0; i < length; i++) block[i] = values[entry_at(tokens, row, begin + i).place];
    if (softcap) cap(block, length, softcap);
    for (int i = length; i % LANES; i++) block[i] = -INFINITY;
}

// ---- The softmax over a keep set

void set_stats(const Tokens *tokens, const float *values, const Statistics *out) {
    EACH_TOKEN
    for (int64_t row = 0; row < tokens->rows; row++) {
        _Alignas(CACHE_LINE) float x[BLOCK];
        const unsigned mode = flush_subnormals();
        const float scale = tokens->inverse_temperature[row] * LOG2_E;
        const Row block_row = {.data = (char *)x, .dtype = FP32, .stride = sizeof(float)};
        Running running = {.maximum = -FLT_MAX};
        for (int64_t begin = 0, count = entry_count(tokens, row); begin < count; begin += BLOCK) {
            _Alignas(CACHE_LINE) float members[BLOCK], z[BLOCK];
            const int length = block_length(begin, count);
            int label = -1;
            load_entries(x, tokens, values, tokens->softcap, row, begin, length);
            for (int i = 0; i < length; i++) {
                const Entry entry = entry_at(tokens, row, begin + i);
                if (!entry.in_set) x[i] = -INFINITY;
                if (entry.in_set && entry.is_label) label = i;
            }
            begin_block(&running, z, members, block_row, 0, length, label, scale);
            add_block(&running, z, members, NULL, block_row, 0, length, scale, false, false);
        }
        out->maximum[row] = running.maximum;
        out->total[row] = running.total;
        out->target[row] = running.target;
        restore_mode(mode);
    }
}

// Writes one softmax's gradient by a block of entries to `x`, as if all of them were in its sums.
static void softmax_grads(
    float *x, const Tokens *tokens, const float *values, const float *ref_values, const Coefficients *coefficients,
    int64_t row, int64_t begin, int length
) {
    _Alignas(CACHE_LINE) float r[BLOCK], capped[BLOCK];
    const Shard shard = {
        .inverse_temperature = tokens->inverse_temperature, .ref_share = tokens->beta, .policy_share = 1 - tokens->beta
    };
    const Row none = {0};  // there is no row to prefetch
    load_entries(x, tokens, values, tokens->softcap, row, begin, length);
    if (tokens->softcap) memcpy(capped, x, length * sizeof(float));
    if (coefficients->by_gap || coefficients->by_reference || coefficients->by_mixture) {
        const Term term = coefficients->by_gap ? GAP_TERM : coefficients->by_reference ? REFERENCE_TERM : MIXTURE_TERM;
        load_entries(r, tokens, ref_values, tokens->ref_softcap, row, begin, length);
        block_gradient(x, r, none, none, 0, length, &shard, coefficients, row, term);
    } else {
        block_gradient(x, NULL, none, none, 0, length, &shard, coefficients, row, NO_TERM);
    }
    for (int i = 0; i < length && begin + i < tokens->per_token; i++) {
        if (entry_at(tokens, row, begin + i).is_label) x[i] = coefficients->at_label[row];
    }
    if (tokens->softcap) through_cap(x, capped, length, tokens->softcap);
}

// Turns `values` into their gradient. `reads_row` marks the tokens that have a softmax over the whole row.
void entry_grads(
    const Tokens *tokens, float *values, const float *ref_values, const bool *reads_row, const Coefficients *of_rows,
    const Coefficients *of_sets, const float *grad_picked
) {
    const int64_t omitted = tokens->top ? tokens->top + 1 : 0;
    EACH_TOKEN
    for (int64_t row = 0; row < tokens->rows; row++) {
        _Alignas(CACHE_LINE) float row_grads[BLOCK], set_grads[BLOCK];
        const unsigned mode = flush_subnormals();
        for (int64_t begin = 0, count = entry_count(tokens, row); begin < count; begin += BLOCK) {
            const int length = block_length(begin, count);
            if (reads_row[row]) softmax_grads(row_grads, tokens, values, ref_values, of_rows, row, begin, length);
            if (of_sets) softmax_grads(set_grads, tokens, values, NULL, of_sets, row, begin, length);
            for (int i = 0; i < length; i++) {
                const Entry entry = entry_at(tokens, row, begin + i);
                float grad = reads_row[row] && begin + i >= omitted ? row_grads[i] : 0;
                if (of_sets && entry.in_set) grad += set_grads[i];
                if (grad_picked && begin + i < tokens->per_token) grad += grad_picked[entry.place];
                values[entry.place] = grad;
            }
        }
        restore_mode(mode);
    }
}

// ---- The head, as one dot product an entry. Its matrices are [1, rows, hidden_size].

INLINE Row head_row(const Matrix *matrix, int64_t row) { return row_at(matrix, row, INT64_MAX); }

INLINE float dot(const float *a, const float *b, int length) {
    float lanes[LANES] = {0};
    int i = 0;
    for (; i + LANES <= length; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += a[i + lane] * b[i + lane];
    }
    for (; i < length; i++) lanes[0] += a[i] * b[i];
    return sum_of(lanes);
}

void project_entries(const Tokens *tokens, const Head *head, const Matrix *hidden, const Matrix *weight, float *values) {
    EACH_TOKEN
    for (int64_t row = 0; row < tokens->rows; row++) {
        _Alignas(CACHE_LINE) float h[BLOCK], w[BLOCK];
        for (int64_t begin = 0; begin < head->hidden_size; begin += BLOCK) {
            const int length = block_length(begin, head->hidden_size);
            load(h, head_row(hidden, head->rows[row]), begin, length);
            for (int64_t slot = 0, count = entry_count(tokens, row); slot < count; slot++) {
                const Entry entry = entry_at(tokens, row, slot);
                if (begin == 0) values[entry.place] = 0;
                if (!entry.present) continue;
                load(w, head_row(weight, entry.column), begin, length);
                values[entry.place] += dot(h, w, length);
            }
        }
    }
}

void write_grad_hidden(
    const Tokens *tokens, const Head *head, const Matrix *hidden, const Matrix *weight, const float *grads,
    const Matrix *out
) {
    EACH_TOKEN
    for (int64_t row = 0; row < tokens->rows; row++) {
        _Alignas(CACHE_LINE) float sums[BLOCK], w[BLOCK];
        const unsigned mode = flush_subnormals();
        for (int64_t begin = 0; begin < head->hidden_size; begin += BLOCK) {
            const int length = block_length(begin, head->hidden_size);
            memset(sums, 0, length * sizeof(float));
            for (int64_t slot = 0, count = entry_count(tokens, row); slot < count; slot++) {
                const Entry entry = entry_at(tokens, row, slot);
                if (!entry.present) continue;
                load(w, head_row(weight, entry.column), begin, length);
                for (int i = 0; i < length; i++) sums[i] += grads[entry.place] * w[i];
            }
            store(head_row(out, head->rows[row]), sums, begin, length);
        }
        restore_mode(mode);
    }
}

typedef struct {
    int64_t hidden_row, place;
} WeightTerm;

// Lists the entries by their column, and within it by their token. `ends` come as zeros [columns + 1].
static void sort_by_column(const Tokens *tokens, const Head *head, int64_t *ends, WeightTerm *terms) {
    for (int64_t row = 0; row < tokens->rows; row++) {
        for (int64_t slot = 0, count = entry_count(tokens, row); slot < count; slot++) {
            const Entry entry = entry_at(tokens, row, slot);
            if (entry.present) ends[entry.column + 1]++;
        }
    }
    for (int64_t column = 0; column < tokens->columns; column++) ends[column + 1] += ends[column];
    for (int64_t row = 0; row < tokens->rows; row++) {
        for (int64_t slot = 0, count = entry_count(tokens, row); slot < count; slot++) {
            const Entry entry = entry_at(tokens, row, slot);
            if (entry.present) terms[ends[entry.column]++] = (WeightTerm){head->rows[row], entry.place};
        }
    }
}

// Tokens share rows of the weight, so here a thread takes a row of the weight at a time.
void add_grad_weight(
    const Tokens *tokens, const Head *head, const Matrix *hidden, const Matrix *weight, const float *grads,
    const Matrix *out, int64_t *ends, WeightTerm *terms
) {
    sort_by_column(tokens, head, ends, terms);
#pragma omp parallel for num_threads(tokens->threads) schedule(dynamic, 64)
    for (int64_t column = 0; column < tokens->columns; column++) {
        _Alignas(CACHE_LINE) float h[BLOCK], sums[BLOCK];
        const int64_t first = column ? ends[column - 1] : 0;
        if (first == ends[column]) continue;
        const unsigned mode = flush_subnormals();
        for (int64_t begin = 0; begin < head->hidden_size; begin += BLOCK) {
            const int length = block_length(begin, head->hidden_size);
            load(sums, head_row(out, column), begin, length);
            for (const WeightTerm *term = terms + first; term < terms + ends[column]; term++) {
                load(h, head_row(hidden, term->hidden_row), begin, length);
                for (int i = 0; i < length; i++) sums[i] += grads[term->place] * h[i];
            }
            store(head_row(out, column), sums, begin, length);
        }
        restore_mode(mode);
    }
}

// ---- A top-k reference. Its ids are the first buckets, and then come the label and all other tokens.

typedef struct {
    double z, ref_logprob;  // the policy's tempered logit, and the reference's logprob
    double slope;           // of z by the stored logit
    double entropy;         // among the bucket's own tokens
    bool in_top, is_label;
} Bucket;

static Bucket bucket_at(const Tokens *tokens, const Buckets *buckets, int64_t row, int64_t slot) {
    const double inverse = tokens->inverse_temperature[row];
    Bucket bucket = {.z = -INFINITY, .ref_logprob = -INFINITY};
    if (slot > tokens->top) {
        if (buckets->maximum[row] != -FLT_MAX) bucket.z = buckets->maximum[row] * inverse + buckets->log_total[row];
        bucket.entropy = buckets->entropy[row];
        return bucket;
    }
    const int64_t place = row * tokens->per_token + slot;
    if (tokens->picks[place] < 0) return bucket;
    const double share = tokens->softcap ? tanh(buckets->picked[place] / tokens->softcap) : 0;
    bucket.z = (tokens->softcap ? tokens->softcap * share : buckets->picked[place]) * inverse;
    bucket.slope = (1 - share * share) * inverse;
    bucket.in_top = slot < tokens->top;
    bucket.is_label = tokens->picks[place] == tokens->labels[row];
    if (bucket.in_top) bucket.ref_logprob = tokens->ref_logprobs[row * tokens->top + slot];
    return bucket;
}

static double log_add(double a, double b) {
    if (a == -INFINITY) return b;
    return (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

// No weight means no contribution, even from an infinite value.
INLINE double weighted(double weight, double value) { return weight == 0 ? 0 : weight * value; }

// A bucket's term of the divergence, and its slope by the policy's logprob. ops/buckets.py has the same formulas.
typedef struct {
    double value, slope;
} BucketTerm;

static BucketTerm bucket_term(const Tokens *tokens, const Buckets *buckets, double logprob, double ref_logprob) {
    const double p = exp(logprob), q = exp(ref_logprob), beta = tokens->beta;
    if (buckets->divergence == FORWARD_KL) return (BucketTerm){weighted(q, ref_logprob - logprob), -q};
    if (buckets->divergence == REVERSE_KL) {
        const double value = weighted(p, logprob - ref_logprob);
        return buckets->rest == SAMPLED ? (BucketTerm){value + (q - p), value} : (BucketTerm){value, value + p};
    }
    if (logprob < buckets->floor) logprob = buckets->floor;
    if (ref_logprob < buckets->floor) ref_logprob = buckets->floor;
    const double mixture = log_add(ref_logprob + log(beta), logprob + log1p(-beta));
    const double of_policy = (1 - beta) * p * (logprob - mixture);
    return (BucketTerm){of_policy + beta * q * (ref_logprob - mixture), of_policy};
}

typedef struct {
    double normalizer, tail;  // log sum e^z of all buckets, and of the last two
    double shift, ref_shift;  // what the divergence subtracts from z and from the reference's logprobs
    double logprob, entropy, kl;
    double tail_slope, total_slope;
} Totals;

static Totals totals_of(const Tokens *tokens, const Buckets *buckets, int64_t row) {
    Totals totals = {.tail = -INFINITY};
    double top = -INFINITY, ref_top = -INFINITY;
    int64_t count = 0;
    for (int64_t slot = 0; slot < tokens->top + 2; slot++) {
        const Bucket bucket = bucket_at(tokens, buckets, row, slot);
        if (bucket.in_top) {
            top = log_add(top, bucket.z);
            ref_top = log_add(ref_top, bucket.ref_logprob);
            count++;
        } else {
            totals.tail = log_add(totals.tail, bucket.z);
        }
    }
    totals.shift = totals.normalizer = log_add(top, totals.tail);
    if (buckets->rest == RENORMALIZE) {
        totals.shift = top == -INFINITY ? 0 : top;
        totals.ref_shift = ref_top;
    }
    if (buckets->rest == TAIL) {
        const double mass = -expm1(ref_top);
        const bool is_empty = count == tokens->vocab_size || (totals.tail == -INFINITY && mass < buckets->rounding);
        const double ref_tail = is_empty ? -INFINITY : log(mass > 0 ? mass : buckets->lost_tail);
        const BucketTerm term = bucket_term(tokens, buckets, totals.tail - totals.normalizer, ref_tail);
        totals.kl = term.value;
        totals.total_slope = totals.tail_slope = term.slope;
    }
    for (int64_t slot = 0; slot < tokens->top + 2; slot++) {
        const Bucket bucket = bucket_at(tokens, buckets, row, slot);
        const double logprob = bucket.z - totals.normalizer;
        if (bucket.is_label) totals.logprob = logprob;
        totals.entropy += weighted(exp(logprob), bucket.entropy - logprob);
        if (!bucket.in_top) continue;
        const BucketTerm term = bucket_term(tokens, buckets, bucket.z - totals.shift, bucket.ref_logprob - totals.ref_shift);
        totals.kl += term.value;
        totals.total_slope += term.slope;
    }
    return totals;
}

void bucket_scores(const Tokens *tokens, const Buckets *buckets, const BucketScores *out) {
    EACH_TOKEN
    for (int64_t row = 0; row < tokens->rows; row++) {
        const Totals totals = tokens->live[row] ? totals_of(tokens, buckets, row) : (Totals){0};
        out->logprobs[row] = totals.logprob;
        out->entropy[row] = totals.entropy;
        out->kl[row] = totals.kl;
        out->normalizer[row] = totals.normalizer;
    }
}

static double kl_slope(const Tokens *tokens, const Buckets *buckets, const Totals *totals, Bucket bucket) {
    const double compared = bucket.z - totals->shift;
    if (bucket.in_top) {
        const BucketTerm term = bucket_term(tokens, buckets, compared, bucket.ref_logprob - totals->ref_shift);
        return term.slope - exp(compared) * totals->total_slope;
    }
    if (buckets->rest == RENORMALIZE || bucket.z == -INFINITY) return 0;
    return exp(bucket.z - totals->tail) * totals->tail_slope - exp(compared) * totals->total_slope;
}

void bucket_grads(const Tokens *tokens, const Buckets *buckets, const Upstream *upstream, const BucketGrads *out) {
    EACH_TOKEN
    for (int64_t row = 0; row < tokens->rows; row++) {
        memset(out->picked + row * tokens->per_token, 0, tokens->per_token * sizeof(float));
        out->entropy[row] = out->normalizer[row] = 0;
        if (!tokens->live[row]) continue;
        const Totals totals = totals_of(tokens, buckets, row);
        for (int64_t slot = 0; slot < tokens->top + 2; slot++) {
            const Bucket bucket = bucket_at(tokens, buckets, row, slot);
            const double logprob = bucket.z - totals.normalizer;
            const double p = exp(logprob);
            double grad = 0;
            if (upstream->logprobs) grad += upstream->logprobs[row] * (bucket.is_label - p);
            if (upstream->entropy) grad += upstream->entropy[row] * weighted(p, bucket.entropy - logprob - totals.entropy);
            if (upstream->kl) grad += upstream->kl[row] * kl_slope(tokens, buckets, &totals, bucket);
            if (upstream->normalizer) grad += upstream->normalizer[row] * p;
            if (slot <= tokens->top) {
                out->picked[row * tokens->per_token + slot] = grad * bucket.slope;
            } else {
                out->normalizer[row] = grad;
                if (upstream->entropy) out->entropy[row] = upstream->entropy[row] * p;
            }
        }
    }
}
