// AVX2 with FMA and F16C, and optionally AVX-VNNI, which Intel's recent CPUs have in place of AVX-512.
#pragma once
#include <immintrin.h>

namespace visum {

constexpr int TILE_VECTORS = 2;
constexpr int BYTE_BIAS = 128;  // 8-bit products want unsigned weights

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Ints round_to_int(Floats value) { return Ints(_mm256_cvtps_epi32(value)); }

INLINE __m128i load_eight(const void* from) { return _mm_cvtsi64_si128(load<int64_t>(from)); }
INLINE __m128i to_words(Ints value) {
    return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(value)), _mm256_extracti128_si256(__m256i(value), 1));
}

INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Ints load_words(const void* from) { return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm256_cvtepu8_epi32(load_eight(from))); }
INLINE Ints load_signed_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(load_eight(from))); }
INLINE void store_halves(void* to, Floats value) { store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_words(void* to, Ints value) { store(to, to_words(value)); }
INLINE void store_bytes(void* to, Ints value) {
    store(to, _mm_cvtsi128_si64(_mm_packs_epi16(to_words(value), to_words(value))));
}

INLINE Ints lookup(const uint8_t* table, Ints indexes) {
    return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indexes)));
}

#ifdef VISUM_AVX_VNNI

constexpr int BYTE_TILE_ROWS = 6;
constexpr bool SHARES_PRODUCTS = false;

// Assembly, for the reason given in avx512.h.
INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}

template <int LARGEST>
INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
    return sums;
}

INLINE Floats byte_extent(Floats values) { return abs(values); }
constexpr int narrow_steps(int) { return 0; }
INLINE Ints widen_sums(Ints sums) { return sums; }

#else

constexpr int BYTE_TILE_ROWS = 4;
constexpr bool SHARES_PRODUCTS = true;

// Stops the compiler from regrouping a tile's integer additions, which would spill its registers.
INLINE Ints in_order(Ints sums) {
    asm volatile("" : "+x"(sums));
    return sums;
}

INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
    return in_order(Ints(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b)))));
}

INLINE Ints widen_sums(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }

// vpmaddubsw saturates the sum of two neighbouring products at 16 bits. Inputs are therefore scaled so that the sum of
// two neighbours fits a byte too, which is at most 128 after rounding, and 128 * 255 is safe.
INLINE Floats byte_extent(Floats values) { return max(abs(values), abs(values + _mm256_permute_ps(values, 0xb1))); }

constexpr int narrow_steps(int largest) { return largest > 127 ? 0 : int(std::bit_floor(32767u / (128u * largest))); }

template <int LARGEST>
INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
    if constexpr (narrow_steps(LARGEST) > 0) return in_order(Ints(_mm256_add_epi16(__m256i(sums), pairs)));
    return in_order(sums + widen_sums(Ints(pairs)));
}

#endif

}  // namespace visum
