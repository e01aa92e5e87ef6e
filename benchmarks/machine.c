// Loops that do nothing but multiply, or read. Each function returns a rate for all its threads together.
#include <omp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif
#ifdef __x86_64__
#include <immintrin.h>
#define KEEP(value) __asm__ volatile("" : "+v"(value))
#else
#define KEEP(value) __asm__ volatile("" : "+w"(value))
#endif

typedef float Floats __attribute__((vector_size(BYTES)));
typedef long long Integers __attribute__((vector_size(BYTES)));

// Enough separate sums to hide an instruction's latency, and few enough for 16 registers.
#define SUMS 12
#define ROUNDS 20000000
#define EACH_SUM _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++)

// KEEP stops the compiler from moving any of the work out of the loop.
#define RATE(name, Vector, operations, step)                                         \
    double name(int threads) {                                                       \
        double start = omp_get_wtime();                                              \
        _Pragma("omp parallel num_threads(threads)") {                               \
            Vector sums[SUMS] = {0}, a = (Vector){0} + 1, b = a;                     \
            for (long round = 0; round < ROUNDS; round++) EACH_SUM {                 \
                KEEP(a);                                                             \
                KEEP(b);                                                             \
                Vector sum = sums[i];                                                \
                sum = step;                                                          \
                KEEP(sum);                                                           \
                sums[i] = sum;                                                       \
            }                                                                        \
        }                                                                            \
        double seconds = omp_get_wtime() - start;                                    \
        return (double)threads * ROUNDS * SUMS * (operations) / seconds;             \
    }

// Tuning for some processors keeps the compiler from fusing a chain of sums by itself.
#if defined(__AVX512F__)
RATE(float32, Floats, 2 * BYTES / 4, _mm512_fmadd_ps(a, b, sum))
#elif defined(__AVX2__) && defined(__FMA__)
RATE(float32, Floats, 2 * BYTES / 4, _mm256_fmadd_ps(a, b, sum))
#else
RATE(float32, Floats, 2 * BYTES / 4, sum + a * b)
#endif

#if defined(__AVX512BF16__)
RATE(bfloat16, Floats, 2 * BYTES / 2, _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b))
#endif

// Without VNNI, the fastest way to sum products of bytes is in 16 bits.
#if defined(__AVX512VNNI__)
RATE(int8, Integers, 2 * BYTES, _mm512_dpbusd_epi32(sum, a, b))
#elif defined(__AVX512BW__)
RATE(int8, Integers, 2 * BYTES, _mm512_add_epi16(sum, _mm512_maddubs_epi16(a, b)))
#elif defined(__AVXVNNI__)
RATE(int8, Integers, 2 * BYTES, _mm256_dpbusd_avx_epi32(sum, a, b))
#elif defined(__AVX2__) && !defined(__AVX512F__)
RATE(int8, Integers, 2 * BYTES, _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b)))
#endif

int vector_bits(void) { return 8 * BYTES; }

// A core may read faster from several places at once, so each thread follows `streams` of them.
// It asks for the line so many bytes `ahead`, unless that is 0.
double reading(int threads, int streams, int ahead) {
    enum { SIZE = 1 << 30, PAGE = 1 << 21, LINE = 64 / BYTES };
    static Integers *block;
    if (!block) {
        block = aligned_alloc(PAGE, SIZE);
#ifdef MADV_HUGEPAGE
        madvise(block, SIZE, MADV_HUGEPAGE);
#endif
        memset(block, 1, SIZE);
    }
    // An odd number of lines keeps the streams out of each other's cache sets.
    long length = ((SIZE / 64 / threads / streams - 64) | 1) * LINE;
    double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        const Integers *own = block + omp_get_thread_num() * streams * length;
        Integers sum = {0};
        for (long at = 0; at < length; at += LINE)
            for (int stream = 0; stream < streams; stream++) {
                const Integers *line = own + stream * length + at;
                if (ahead) __builtin_prefetch((const char *)line + ahead);
                for (int i = 0; i < LINE; i++) sum ^= line[i];
            }
        KEEP(sum);
    }
    return (double)threads * streams * length * BYTES / (omp_get_wtime() - start);
}
