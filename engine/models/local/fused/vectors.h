// The widest vectors that this processor has, and the few operations on them that the kernel needs.

#include <math.h>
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

#if (LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__))
#define VNNI 1
#else
#define VNNI 0
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define ROUNDER 12582912.f // Adding it rounds a float to a whole number, which is then in its low bits.

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t pairs __attribute__((vector_size(4 * LANES)));
typedef int16_t words __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef int32_t bits __attribute__((may_alias));

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long pieces(long count, long size) { return (count + size - 1) / size; }
INLINE vec pick(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE ivec spread(const bits *word) { return (ivec){0} + *word; }
INLINE vec magnitude(vec x) { return (vec)((ivec)x & 0x7fffffff); }

INLINE vec larger(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return pick(a > b, a, b);
#endif
}

INLINE ivec lane_numbers(void) {
    ivec numbers;
    UNROLLED for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

// Each lane takes the value of the lane `width` away.
INLINE vec swapped(vec x, int width) {
#if defined(__clang__)
    vec other;
    UNROLLED for (int i = 0; i < LANES; i++) other[i] = x[i ^ width];
    return other;
#else
    return __builtin_shuffle(x, lane_numbers() ^ width);
#endif
}

// These two give their result in every lane.
INLINE vec greatest(vec x) {
    UNROLLED for (int shift = 0; shift < __builtin_ctz(LANES); shift++) x = larger(x, swapped(x, 1 << shift));
    return x;
}

INLINE vec total(vec x) {
    UNROLLED for (int shift = 0; shift < __builtin_ctz(LANES); shift++) x += swapped(x, 1 << shift);
    return x;
}

// For x of at most 80. It is 0 below -60, which keeps later products clear of subnormals.
// It is within about one unit in the last place, or if `rough`, within a thousandth.
INLINE vec exponential(vec x, int rough) {
    vec shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER, r, p;
    if (rough) {
        r = x - n * 0.693147181f;
        p = 1.f + r * (1.f + r * (0.504f + r * (1.f / 6)));
    } else {
        r = x - n * 0.693359375f + n * 2.12194440e-4f;
        p = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
        p = 1.f + r * (1.f + r * (1.f / 2 + r * (1.f / 6 + r * p)));
    }
    return (vec)(((ivec)p + ((ivec)shifted << 23)) & ~(x < -60.f));
}

// In each lane, add two products of 16-bit integers. With the intrinsics, GCC copies the sum at every use.
INLINE ivec add_word_products(ivec sum, ivec a, ivec b) {
#if VNNI && LANES == 16
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif VNNI
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif LANES == 16
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16((__m512i)a, (__m512i)b)));
#elif LANES == 8
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
#else
    sum += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
    return sum;
}

// In each lane, add four products of a signed byte of `a` and an unsigned one of `b`. It needs AVX2.
// Without VNNI, each half of a lane adds two of them, and wraps around at 16 bits.
INLINE ivec add_byte_products(ivec sum, ivec a, ivec b) {
#if VNNI && LANES == 16
    __asm__("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif VNNI
    __asm__("%{vex%} vpdpbusd %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif LANES >= 8
    ivec products;
    __asm__("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(a), "v"(b));
#endif
    return sum;
}
