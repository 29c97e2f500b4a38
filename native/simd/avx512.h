// AVX-512, with or without VNNI.
#pragma once
#if defined(__GNUC__) && !defined(__clang__)  // GCC 12 takes its own _mm512_undefined_* for mistakes
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

namespace visum {

constexpr int TILE_VECTORS = 2, BYTE_TILE_ROWS = 6;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Ints round_to_int(Floats value) { return Ints(_mm512_cvtps_epi32(value)); }

INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Ints load_words(const void* from) { return Ints(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
INLINE Ints load_signed_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_halves(void* to, Floats value) { store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_words(void* to, Ints value) { store(to, _mm512_cvtepi32_epi16(__m512i(value))); }
INLINE void store_bytes(void* to, Ints value) { store(to, _mm512_cvtepi32_epi8(__m512i(value))); }

INLINE Ints lookup(const uint8_t* table, Ints indexes) {
    return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indexes)));
}

INLINE Ints load_bytes_as_words(const void* from) { return Ints(_mm512_cvtepi8_epi16(load<__m256i>(from))); }
INLINE Ints word_pair_products(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
INLINE Ints byte_pair_products(Ints a, Ints b) { return Ints(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }

}  // namespace visum

#define VNNI_ENCODING ""
#include "x86_products.h"
