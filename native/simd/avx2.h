// AVX2 with FMA and F16C, and optionally AVX-VNNI, which Intel's recent CPUs have in place of AVX-512.
#pragma once
#include <immintrin.h>

namespace visum {

constexpr int TILE_VECTORS = 2, BYTE_TILE_ROWS = 6;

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

INLINE Ints load_bytes_as_words(const void* from) { return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
INLINE Ints word_pair_products(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
INLINE Ints byte_pair_products(Ints a, Ints b) { return Ints(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }

}  // namespace visum

#define VNNI_ENCODING "%{vex%} "
#include "x86_products.h"
