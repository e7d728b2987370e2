// The contract's passes over the logits, for CPUs. native_backend.py calls them, and native_build.py compiles them.
//
// A thread takes a row at a time, and a row is worked through in blocks that stay in the first-level cache. Each block
// is widened to fp32 once, so the arithmetic knows nothing of dtypes, strides, padding or the label. It is plain C for
// the compiler's vectoriser, and every sum has a fixed order: a row's bits don't depend on its batch or its thread.
// A block goes through several short loops, because a CPU overlaps their iterations better than those of one long loop.

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

enum { BLOCK = 2048, LANES = 32, CACHE_LINE = 64 };
enum { FP32, BF16, FP16 };
static const float LOG2_E = 1.4426950408889634f;
static const double LN_2 = 0.6931471805599453;
static const float FLOOR = -127.0f;  // the exponent for which power_of_2 gives exactly 0

// ---- Arguments. Each struct has a twin in native_backend.py. A NULL pointer means that the thing isn't wanted.

typedef struct {
    char *data;
    int64_t dtype;
    int64_t outer_stride, inner_stride, column_stride;  // in bytes
    float softcap;                                      // 0 for none
} Matrix;

typedef struct {
    int64_t rows, inner;     // the rows are [rows / inner, inner]
    int64_t width, columns;  // all columns, and those that aren't padding
    int64_t threads;
    int64_t omitted_width;
    const bool *live;
    const int64_t *label_column;  // -1 where another shard has the label
    const float *inverse_temperature;
    const int32_t *omitted;         // [rows, omitted_width], ascending, and the last of a row lies past all columns
    float ref_share, policy_share;  // of the mixture: beta and 1 - beta
} Shard;

typedef struct {
    float *maximum, *total, *target, *moment, *ref_maximum, *ref_total, *ref_target, *gap, *ref_gap;
} Statistics;

typedef struct {
    const float *maximum, *log_total, *ref_maximum, *ref_log_total;
    float *mixture, *ref_mixture;
} Mixture;

typedef struct {
    const float *maximum, *constant, *at_label, *by_exponent, *by_gap, *by_reference, *by_mixture, *ref_maximum,
        *log_ratio;
} Coefficients;

// ---- Number formats

INLINE float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t as_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float from_bf16(uint16_t half) { return as_float((uint32_t)half << 16); }

// To nearest, ties to even. Rounding could carry a NaN over into 0, so a NaN sets every bit.
INLINE uint16_t to_bf16(float value) {
    uint32_t bits = as_bits(value);
    uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return (rounded | -(uint32_t)(value != value)) >> 16;
}

INLINE float from_fp16(uint16_t half) {
    int32_t magnitude = half & 0x7fff;
    uint32_t bias = magnitude >= 0x7c00 ? 224 : 112;  // infinity and NaN keep the largest exponent
    float normal = as_float(((uint32_t)magnitude << 13) + (bias << 23));
    float value = magnitude < 0x400 ? magnitude * 0x1p-24f : normal;
    return as_float(as_bits(value) | (uint32_t)(half & 0x8000) << 16);
}

// To nearest, ties to even.
INLINE uint16_t to_fp16(float value) {
    int32_t magnitude = as_bits(value) & 0x7fffffff;
    int32_t subnormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f);  // the last place of 0.5 is 2^-24
    int32_t normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    int32_t half = magnitude < (113 << 23) ? subnormal : normal;
    half = half > 0x7c00 ? 0x7c00 : half;
    half = magnitude > 0x7f800000 ? 0x7e00 : half;
    return half | ((as_bits(value) >> 16) & 0x8000);
}

#if defined __AVX2__ && defined __F16C__ && !defined __clang__
// GCC doesn't find the best conversions by itself. <immintrin.h> would double the time of the build.
#define X86_CONVERSIONS
typedef int Ints __attribute__((vector_size(32), aligned(4), may_alias));
typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef short Halves __attribute__((vector_size(16), aligned(2), may_alias));
typedef unsigned Bits __attribute__((vector_size(32)));
typedef char Bytes __attribute__((vector_size(32)));
typedef long long TwoLongs __attribute__((vector_size(16)));
typedef long long FourLongs __attribute__((vector_size(32), aligned(2), may_alias));

// from_bf16 of eight numbers. The load fills both halves of a register, and one shuffle does the rest.
INLINE Floats from_8_bf16(const uint16_t *halves) {
    const char O = -1;  // gives a zero byte
    const Bytes places = {O, O, 0, 1, O, O, 2,  3,  O, O, 4,  5,  O, O, 6,  7,
                          O, O, 8, 9, O, O, 10, 11, O, O, 12, 13, O, O, 14, 15};
    Bytes twice = (Bytes)__builtin_ia32_vbroadcastsi256((TwoLongs)*(const Halves *)halves);
    return (Floats)__builtin_ia32_pshufb256(twice, places);
}

// to_bf16 of eight numbers, each still in 32 bits.
INLINE Ints to_8_bf16(const float *block) {
    Floats values = *(const Floats *)block;
    Bits rounded = (Bits)values + 0x7fff + (((Bits)values >> 16) & 1);
    return (Ints)((rounded | (Bits)(values != values)) >> 16);
}

// Packing works within each half of a register, so the quarters come out in the order 0, 2, 1, 3.
INLINE FourLongs to_16_bf16(const float *block) {
    FourLongs packed = (FourLongs)__builtin_ia32_packusdw256(to_8_bf16(block), to_8_bf16(block + 8));
    return __builtin_shuffle(packed, (FourLongs){0, 2, 1, 3});
}
#endif

// ---- Arithmetic

// Results below 1e-38 become 0, because x86 takes a hundred cycles over each subnormal one. Returns the mode before.
INLINE unsigned flush_subnormals(void) {
#ifdef __SSE2__
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | _MM_FLUSH_ZERO_ON);
    return before;
#else
    return 0;
#endif
}

INLINE void restore_mode(unsigned mode) {
#ifdef __SSE2__
    _mm_setcsr(mode);
#endif
}

// The base-2 exponent of a logit, within [FLOOR, 0] or NaN. Subtracting first keeps large logits exact.
INLINE float exponent(float x, float maximum, float scale, float floor) {
    float z = (x - maximum) * scale;
    return z < floor ? floor : z;
}

// 2^z for z in [FLOOR, 0], as 2^n 2^f with n whole and |f| <= 1/2. The result is within 2e-7 of the true one.
INLINE float power_of_2(float z) {
    const float rounder = 0x1.8p23f + 127;  // adding it leaves n + 127, the bits of 2^n's exponent, in the last places
    float shifted = z + rounder;
    float f = z - (shifted - rounder);
    float polynomial = 0.0013264727f;
    polynomial = polynomial * f + 0.0096715129f;
    polynomial = polynomial * f + 0.0555073358f;
    polynomial = polynomial * f + 0.2402224243f;
    polynomial = polynomial * f + 0.6931470037f;
    float whole = as_float(as_bits(shifted) << 23);
    return whole + whole * f * polynomial;
}

// log2 of a positive number, as n + log2(m) with m within a factor of sqrt(2) of 1, by the series of atanh.
INLINE float log_2(float value) {
    int32_t n = (int32_t)(as_bits(value) - as_bits(0.70710678f)) >> 23;
    float m = as_float(as_bits(value) - ((uint32_t)n << 23));
    float y = (m - 1) / (m + 1);
    float square = y * y;
    float series = 1 + square * (1.0f / 3 + square * (1.0f / 5 + square * (1.0f / 7 + square * (1.0f / 9))));
    return n + 2 * LOG2_E * y * series;
}

// FLOOR, hidden from the compiler. A known bound is turned into a branch, and then into slower vector code.
static const volatile float opaque_floor = FLOOR;

// The exponents of a block, up to the end of its last group of lanes. `z` may be `x`.
INLINE void exponents(float *z, const float *x, int length, float maximum, float scale) {
    const float floor = opaque_floor;
    for (int i = 0; i < length; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) z[i + lane] = exponent(x[i + lane], maximum, scale, floor);
    }
}

// log2(p / M) for the mixture M, where log2(p / q) is z - ref_z + offset.
static void log_over_mixture(
    float *restrict out, const float *z, const float *ref_z, int length, float offset, const Shard *shard
) {
    const float ref_share = shard->ref_share, policy_share = shard->policy_share;
    const float floor = opaque_floor;
    const int padded = (length + LANES - 1) / LANES * LANES;
    for (int i = 0; i < padded; i++) out[i] = exponent(-fabsf(z[i] - ref_z[i] + offset), 0, 1, floor);
    for (int i = 0; i < padded; i++) {
        float smaller = power_of_2(out[i]);  // the smaller of p and q, over the larger
        bool q_is_larger = z[i] - ref_z[i] + offset < 0;
        out[i] = q_is_larger ? ref_share + policy_share * smaller : policy_share + ref_share * smaller;
    }
    for (int i = 0; i < padded; i++) {
        float log_ratio = z[i] - ref_z[i] + offset;
        out[i] = (log_ratio > 0 ? 0 : log_ratio) - log_2(out[i]);
    }
}

// x becomes c tanh(x / c). Near 0, where (1 - e) / (1 + e) with e = exp(-2 |x / c|) cancels, it is a Pade approximant.
static void cap(float *block, int length, float softcap) {
    const float inverse = 1 / softcap;
    const float floor = opaque_floor;
    for (int i = 0; i < length; i++) {
        float u = fabsf(block[i] * inverse);
        float square = u * u;
        float e = power_of_2(exponent(-u, 0, 2 * LOG2_E, floor));
        bool small = u < 0.75f;
        float numerator = small ? u * (945 + square * (105 + square)) : 1 - e;
        float denominator = small ? 945 + square * (420 + 15 * square) : 1 + e;
        block[i] = copysignf(softcap * (numerator / denominator), block[i]);
    }
}

// ---- Moving a block between a row and the cache

typedef struct {
    char *data;
    int64_t dtype, stride;
    float softcap;
} Row;

INLINE Row row_of(const Matrix *matrix, const Shard *shard, int64_t row) {
    int64_t offset = row / shard->inner * matrix->outer_stride + row % shard->inner * matrix->inner_stride;
    return (Row){matrix->data + offset, matrix->dtype, matrix->column_stride, matrix->softcap};
}

INLINE int64_t size_of(int64_t dtype) { return dtype == FP32 ? 4 : 2; }

INLINE int block_length(int64_t begin, int64_t end) { return end - begin < BLOCK ? end - begin : BLOCK; }

static void widen(float *restrict block, const char *restrict source, int64_t dtype, int length) {
    const uint16_t *halves = (const uint16_t *)source;
    int i = 0;
    if (dtype == FP32) {
        memcpy(block, source, length * sizeof(float));
    } else if (dtype == BF16) {
#ifdef X86_CONVERSIONS
#pragma GCC unroll 4
        for (; i + 8 <= length; i += 8) *(Floats *)(block + i) = from_8_bf16(halves + i);
#endif
        for (; i < length; i++) block[i] = from_bf16(halves[i]);
    } else {
#ifdef X86_CONVERSIONS
        for (; i + 8 <= length; i += 8) *(Floats *)(block + i) = __builtin_ia32_vcvtph2ps256(*(Halves *)(halves + i));
#endif
        for (; i < length; i++) block[i] = from_fp16(halves[i]);
    }
}

static void narrow(char *restrict target, const float *restrict block, int64_t dtype, int length) {
    uint16_t *halves = (uint16_t *)target;
    int i = 0;
    if (dtype == FP32) {
        memcpy(target, block, length * sizeof(float));
    } else if (dtype == BF16) {
#if defined X86_CONVERSIONS && !defined __AVX512F__  // with AVX-512, the plain loop is the faster one
        for (; i + 16 <= length; i += 16) *(FourLongs *)(halves + i) = to_16_bf16(block + i);
#endif
        for (; i < length; i++) halves[i] = to_bf16(block[i]);
    } else {
#ifdef X86_CONVERSIONS
        for (; i + 8 <= length; i += 8) *(Halves *)(halves + i) = __builtin_ia32_vcvtps2ph256(*(Floats *)(block + i), 0);
#endif
        for (; i < length; i++) halves[i] = to_fp16(block[i]);
    }
}

// Fills the last group of lanes with -inf, which adds nothing to any sum.
static void load(float *block, Row row, int64_t begin, int length) {
    const char *source = row.data + begin * row.stride;
    if (row.stride == size_of(row.dtype)) {
        widen(block, source, row.dtype, length);
    } else {
        for (int i = 0; i < length; i++) widen(block + i, source + i * row.stride, row.dtype, 1);
    }
    if (row.softcap) cap(block, length, row.softcap);
    for (int i = length; i % LANES; i++) block[i] = -INFINITY;
}

static void store(Row row, const float *block, int64_t begin, int length) {
    char *target = row.data + begin * row.stride;
    if (row.stride == size_of(row.dtype)) {
        narrow(target, block, row.dtype, length);
    } else {
        for (int i = 0; i < length; i++) narrow(target + i * row.stride, block + i, row.dtype, 1);
    }
}

// Asks memory for a group of lanes of the next block, while this one is being computed. It can't fault.
INLINE void prefetch(Row row, int64_t column) {
    uintptr_t address = (uintptr_t)row.data + (column + BLOCK) * row.stride;
    __builtin_prefetch((const void *)address);
    __builtin_prefetch((const void *)(address + CACHE_LINE));
}

// ---- Forward

// With AVX-512 this pass waits for memory, and one long loop spreads its prefetches better than two short ones.
#ifdef __AVX512F__
static const bool EXPONENTS_FIRST = false;
#else
static const bool EXPONENTS_FIRST = true;
#endif

// An online softmax of the columns so far. `moment` is in base 2.
typedef struct {
    float maximum, target;
    float other_maximum;  // the other model's, as `gap` has it
    double total, moment, gap;
    const int32_t *omitted;  // the next column to leave out
} Running;

INLINE double sum_of(const float *lanes) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

// A NaN is passed over here. It shows in the sums.
static float maximum_of(const float *block, int length) {
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = -FLT_MAX;
    for (int i = 0; i < length; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) lanes[lane] = block[i + lane] > lanes[lane] ? block[i + lane] : lanes[lane];
    }
    float maximum = -FLT_MAX;
#pragma omp simd reduction(max : maximum)
    for (int lane = 0; lane < LANES; lane++) maximum = lanes[lane] > maximum ? lanes[lane] : maximum;
    return maximum;
}

// Loads a block without its label and its omitted columns, and moves the running sums to the new maximum. With
// EXPONENTS_FIRST, it puts the block's exponents in `z`.
static void begin_block(
    Running *running, float *z, float *block, Row row, int64_t begin, int length, int64_t label, float scale
) {
    load(block, row, begin, length);
    if (label >= begin && label < begin + length) {
        running->target = block[label - begin];
        block[label - begin] = -INFINITY;
    }
    while (running->omitted && *running->omitted < begin + length) block[*running->omitted++ - begin] = -INFINITY;
    float maximum = maximum_of(block, length);
    if (maximum > running->maximum) {
        double shift = fmax(((double)running->maximum - maximum) * scale, FLOOR);
        double factor = shift > FLOOR ? exp2(shift) : 0;
        running->moment = (running->moment + shift * running->total) * factor;
        // No probability, no gap, even an infinite one.
        running->gap = factor > 0 ? (running->gap + ((double)running->maximum - maximum) * running->total) * factor : 0;
        running->total *= factor;
        running->maximum = maximum;
    }
    if (EXPONENTS_FIRST) exponents(z, block, length, running->maximum, scale);
}

// Moves the gap to the other model's new maximum.
INLINE void follow(Running *running, const Running *other) {
    running->gap += ((double)other->maximum - running->other_maximum) * running->total;
    running->other_maximum = other->maximum;
}

// Callers pass constant flags, so each gets a loop with only what it needs.
INLINE void add_block(
    Running *running, const float *restrict z, const float *x, const float *r, Row row, int64_t begin, int length,
    float scale, bool with_moment, bool with_gap
) {
    const float maximum = running->maximum, other_maximum = running->other_maximum;
    const float floor = opaque_floor;
    float totals[LANES] = {0};
    float moments[LANES] = {0};
    float gaps[LANES] = {0};
    for (int i = 0; i < length; i += LANES) {
        prefetch(row, begin + i);
        for (int lane = 0; lane < LANES; lane++) {
            float own_z = EXPONENTS_FIRST ? z[i + lane] : exponent(x[i + lane], maximum, scale, floor);
            float weight = power_of_2(own_z);
            totals[lane] += weight;
            if (with_moment) moments[lane] += weight * own_z;
            if (with_gap) {
                float gap = (x[i + lane] - maximum) - (r[i + lane] - other_maximum);
                gaps[lane] += weight * (weight == 0 ? 0 : gap);
            }
        }
    }
    running->total += sum_of(totals);
    if (with_moment) running->moment += sum_of(moments);
    if (with_gap) running->gap += sum_of(gaps);
}

static void row_statistics(
    const Shard *shard, const Matrix *logits, const Matrix *ref_logits, const Statistics *out, int64_t row
) {
    _Alignas(CACHE_LINE) float x[BLOCK], r[BLOCK], z[BLOCK], ref_z[BLOCK];
    const float scale = shard->inverse_temperature[row] * LOG2_E;
    const int64_t label = shard->label_column[row];
    const int64_t columns = shard->live[row] ? shard->columns : 0;
    const Row x_row = row_of(logits, shard, row);
    Running policy = {.maximum = -FLT_MAX};
    Running reference = {.maximum = -FLT_MAX};
    if (shard->omitted) policy.omitted = shard->omitted + row * shard->omitted_width;
    for (int64_t begin = 0; begin < columns; begin += BLOCK) {
        int length = block_length(begin, columns);
        begin_block(&policy, z, x, x_row, begin, length, label, scale);
        if (ref_logits) {
            Row r_row = row_of(ref_logits, shard, row);
            begin_block(&reference, ref_z, r, r_row, begin, length, label, scale);
            if (out->ref_gap) {
                follow(&reference, &policy);
                add_block(&reference, ref_z, r, x, r_row, begin, length, scale, false, true);
            } else {
                add_block(&reference, ref_z, r, NULL, r_row, begin, length, scale, false, false);
            }
        }
        if (out->gap) {
            follow(&policy, &reference);
            add_block(&policy, z, x, r, x_row, begin, length, scale, true, true);
        } else if (out->moment) {
            add_block(&policy, z, x, NULL, x_row, begin, length, scale, true, false);
        } else {
            add_block(&policy, z, x, NULL, x_row, begin, length, scale, false, false);
        }
    }
    out->maximum[row] = policy.maximum;
    out->total[row] = policy.total;
    out->target[row] = policy.target;
    if (out->moment) out->moment[row] = policy.moment * LN_2;
    if (ref_logits) {
        out->ref_maximum[row] = reference.maximum;
        out->ref_total[row] = reference.total;
        out->ref_target[row] = reference.target;
    }
    if (out->gap) out->gap[row] = policy.gap;
    if (out->ref_gap) out->ref_gap[row] = reference.gap;
}

void shard_stats(const Shard *shard, const Matrix *logits, const Matrix *ref_logits, const Statistics *out) {
#pragma omp parallel for num_threads(shard->threads) schedule(dynamic)
    for (int64_t row = 0; row < shard->rows; row++) {
        unsigned mode = flush_subnormals();
        row_statistics(shard, logits, ref_logits, out, row);
        restore_mode(mode);
    }
}

// ---- The second round of the JSD

// Loads a block as base-2 exponents, with the label's at the floor.
static void load_exponents(float *block, Row row, int64_t begin, int length, int64_t label, float maximum, float scale) {
    load(block, row, begin, length);
    if (label >= begin && label < begin + length) block[label - begin] = -INFINITY;
    exponents(block, block, length, maximum, scale);
}

static void row_mixture(
    const Shard *shard, const Matrix *logits, const Matrix *ref_logits, const Mixture *mixture, int64_t row
) {
    _Alignas(CACHE_LINE) float x[BLOCK], r[BLOCK], gaps[BLOCK];
    const float scale = shard->inverse_temperature[row] * LOG2_E;
    const float offset = (mixture->ref_log_total[row] - mixture->log_total[row]) * LOG2_E;
    const int64_t label = shard->label_column[row];
    const int64_t columns = shard->live[row] ? shard->columns : 0;
    const Row x_row = row_of(logits, shard, row);
    const Row r_row = row_of(ref_logits, shard, row);
    double policy_sum = 0, reference_sum = 0;
    for (int64_t begin = 0; begin < columns; begin += BLOCK) {
        int length = block_length(begin, columns);
        load_exponents(x, x_row, begin, length, label, mixture->maximum[row], scale);
        load_exponents(r, r_row, begin, length, label, mixture->ref_maximum[row], scale);
        log_over_mixture(gaps, x, r, length, offset, shard);
        float policy_lanes[LANES] = {0};
        float reference_lanes[LANES] = {0};
        for (int i = 0; i < length; i += LANES) {
            prefetch(x_row, begin + i);
            prefetch(r_row, begin + i);
            for (int lane = 0; lane < LANES; lane++) {
                float log_ratio = x[i + lane] - r[i + lane] + offset;
                policy_lanes[lane] += power_of_2(x[i + lane]) * gaps[i + lane];
                reference_lanes[lane] += power_of_2(r[i + lane]) * (gaps[i + lane] - log_ratio);
            }
        }
        policy_sum += sum_of(policy_lanes);
        reference_sum += sum_of(reference_lanes);
    }
    mixture->mixture[row] = policy_sum * LN_2 * exp(-mixture->log_total[row]);
    mixture->ref_mixture[row] = reference_sum * LN_2 * exp(-mixture->ref_log_total[row]);
}

void shard_mixture(const Shard *shard, const Matrix *logits, const Matrix *ref_logits, const Mixture *mixture) {
#pragma omp parallel for num_threads(shard->threads) schedule(dynamic)
    for (int64_t row = 0; row < shard->rows; row++) {
        unsigned mode = flush_subnormals();
        row_mixture(shard, logits, ref_logits, mixture, row);
        restore_mode(mode);
    }
}

// ---- Backward

// The divergence's term of the gradient, as contract.py names them.
typedef enum { NO_TERM, GAP_TERM, REFERENCE_TERM, MIXTURE_TERM } Term;

// Turns a block of logits into their gradient, and spoils `r`. `term` is constant, like the flags of add_block.
INLINE void block_gradient(
    float *restrict x, float *restrict r, Row x_row, Row r_row, int64_t begin, int length, const Shard *shard,
    const Coefficients *coefficients, int64_t row, Term term
) {
    const float scale = shard->inverse_temperature[row] * LOG2_E;
    const float maximum = coefficients->maximum[row];
    const float constant = coefficients->constant[row];
    const float by_exponent = coefficients->by_exponent ? coefficients->by_exponent[row] * LN_2 : 0;
    const float by_gap = term == GAP_TERM ? coefficients->by_gap[row] : 0;
    const float by_reference = term == REFERENCE_TERM ? coefficients->by_reference[row] : 0;
    const float by_mixture = term == MIXTURE_TERM ? coefficients->by_mixture[row] * LN_2 : 0;
    const float offset = term == MIXTURE_TERM ? coefficients->log_ratio[row] * LOG2_E : 0;
    const float ref_maximum = coefficients->ref_maximum ? coefficients->ref_maximum[row] : 0;
    const float floor = opaque_floor;
    _Alignas(CACHE_LINE) float gaps[BLOCK];
    for (int i = 0; i < length; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            if (term == GAP_TERM) r[i + lane] = (x[i + lane] - maximum) - (r[i + lane] - ref_maximum);
            x[i + lane] = exponent(x[i + lane], maximum, scale, floor);
        }
    }
    if (term == REFERENCE_TERM || term == MIXTURE_TERM) exponents(r, r, length, ref_maximum, scale);
    if (term == MIXTURE_TERM) log_over_mixture(gaps, x, r, length, offset, shard);
    for (int i = 0; i < length; i += LANES) {
        prefetch(x_row, begin + i);
        if (term != NO_TERM) prefetch(r_row, begin + i);
        for (int lane = 0; lane < LANES; lane++) {
            float z = x[i + lane];
            float weight = power_of_2(z);
            float factor = constant + by_exponent * z;
            if (term == GAP_TERM) {
                float gap = r[i + lane];
                factor += by_gap * (weight == 0 ? 0 : gap);
            }
            if (term == MIXTURE_TERM) factor += by_mixture * gaps[i + lane];
            x[i + lane] = weight * factor;
            if (term == REFERENCE_TERM) x[i + lane] += by_reference * power_of_2(r[i + lane]);
        }
    }
}

// Multiplies by the cap's slope, 1 - tanh^2. In this form it is exactly 0 where the cap is reached.
static void through_cap(float *restrict gradient, const float *restrict capped, int length, float softcap) {
    const float inverse = 1 / softcap;
    for (int i = 0; i < length; i++) gradient[i] *= (softcap - capped[i]) * inverse * ((softcap + capped[i]) * inverse);
}

static void row_gradient(
    const Shard *shard, const Matrix *out, const Matrix *logits, const Matrix *ref_logits,
    const Coefficients *coefficients, int64_t row
) {
    static const float zeros[BLOCK];
    _Alignas(CACHE_LINE) float x[BLOCK], r[BLOCK], capped[BLOCK];
    const bool has_term = coefficients->by_gap || coefficients->by_reference || coefficients->by_mixture;
    const int64_t label = shard->label_column[row];
    const int64_t columns = shard->live[row] ? shard->columns : 0;
    const Row x_row = row_of(logits, shard, row);
    const Row r_row = has_term ? row_of(ref_logits, shard, row) : x_row;
    const Row out_row = row_of(out, shard, row);
    for (int64_t begin = 0; begin < columns; begin += BLOCK) {
        int length = block_length(begin, columns);
        load(x, x_row, begin, length);
        if (x_row.softcap) memcpy(capped, x, length * sizeof(float));
        if (has_term) load(r, r_row, begin, length);
        if (coefficients->by_gap) {
            block_gradient(x, r, x_row, r_row, begin, length, shard, coefficients, row, GAP_TERM);
        } else if (coefficients->by_reference) {
            block_gradient(x, r, x_row, r_row, begin, length, shard, coefficients, row, REFERENCE_TERM);
        } else if (coefficients->by_mixture) {
            block_gradient(x, r, x_row, r_row, begin, length, shard, coefficients, row, MIXTURE_TERM);
        } else {
            block_gradient(x, NULL, x_row, x_row, begin, length, shard, coefficients, row, NO_TERM);
        }
        if (label >= begin && label < begin + length) x[label - begin] = coefficients->at_label[row];
        if (x_row.softcap) through_cap(x, capped, length, x_row.softcap);
        store(out_row, x, begin, length);
    }
    for (int64_t begin = columns; begin < shard->width; begin += BLOCK) {
        store(out_row, zeros, begin, block_length(begin, shard->width));
    }
}

// `out` may be `logits`: each block is read whole before it is written.
void shard_grad(
    const Shard *shard, const Matrix *out, const Matrix *logits, const Matrix *ref_logits,
    const Coefficients *coefficients
) {
#pragma omp parallel for num_threads(shard->threads) schedule(dynamic)
    for (int64_t row = 0; row < shard->rows; row++) {
        unsigned mode = flush_subnormals();
        row_gradient(shard, out, logits, ref_logits, coefficients, row);
        restore_mode(mode);
    }
}
