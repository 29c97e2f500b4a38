// The vector layer. Arithmetic comes from the compiler's vector extensions; each file in simd/ adds the rest:
//
//   fma, max, round_to_int      load_halves, store_halves     load_bytes, load_signed_bytes, load_words
//   store_words, store_bytes    narrow lanes that fit         lookup: a 16-entry byte table
//   dot_bytes                   adds, to each of some sums, the products of each lane's four weights and four int8.
//                               Full-range weights are stored as int8 plus BYTE_BIAS.
//   NARROW_SUMS, widen_sums     whether dot_bytes keeps two 16-bit sums in a lane, which wrap; their total
//   TILE_VECTORS, BYTE_TILE_ROWS    the tile that fits the registers
//
// x86 also defines WORD_PRODUCTS and dot_words, which adds the products of each lane's two int16. Elsewhere those are
// no quicker than float32's, so `fast` multiplies floats.
#pragma once
#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#ifdef VISUM_NO_UNROLL  // sanitised builds: unrolled tiles would take minutes to compile
#define INLINE inline
#define UNROLL_BY(count)
#else
#define INLINE inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(GCC unroll count)
#endif
#define UNROLL UNROLL_BY(32)
#if defined(VISUM_AVX512) || defined(VISUM_AVX2) || defined(VISUM_NEON)
#define UNROLL_STEPS UNROLL
#else  // a portable byte product is a dozen instructions, and unrolling them is half of the whole build's time
#define UNROLL_STEPS UNROLL_BY(1)
#endif

namespace visum {

#if defined(VISUM_AVX512)
constexpr int LANES = 16;
#elif defined(VISUM_AVX2)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Pairs = uint16_t __attribute__((vector_size(4 * LANES)));  // two 16-bit words a lane
using Words = int16_t __attribute__((vector_size(4 * LANES)));

template <class T = Floats>
INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value + Ints{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Floats abs(Floats value) { return Floats(Bits(value) & 0x7fffffffu); }

}  // namespace visum

#if defined(VISUM_AVX512)
#include "simd/avx512.h"
#elif defined(VISUM_AVX2)
#include "simd/avx2.h"
#elif defined(VISUM_NEON)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

namespace visum {

constexpr int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }

// The first `count` lanes, or all if there are more; the rest are `fill`.
INLINE Floats load_some(const float* from, int64_t count, float fill = 0) {
    if (count >= LANES) return load(from);
    Floats value = splat(fill);
    if (count > 0) std::memcpy(&value, from, size_t(count) * sizeof(float));
    return value;
}

INLINE void store_some(float* to, Floats value, int64_t count) {
    if (count >= LANES) return store(to, value);
    if (count > 0) std::memcpy(to, &value, size_t(count) * sizeof(float));
}

INLINE Ints lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Ints>(numbers);
}

// Combines the lanes by halves, down to four.
template <class Vector, class Combine>
INLINE auto reduce_to_four(Vector value, Combine combine) {
    constexpr int count = sizeof(Vector) / 4;
    if constexpr (count == 16) {
        return reduce_to_four(combine(__builtin_shufflevector(value, value, 0, 1, 2, 3, 4, 5, 6, 7),
                                      __builtin_shufflevector(value, value, 8, 9, 10, 11, 12, 13, 14, 15)),
                              combine);
    } else if constexpr (count == 8) {
        return combine(__builtin_shufflevector(value, value, 0, 1, 2, 3),
                       __builtin_shufflevector(value, value, 4, 5, 6, 7));
    } else {
        return value;
    }
}

template <class Vector, class Combine>
INLINE auto reduce(Vector value, Combine combine) {
    auto four = reduce_to_four(value, combine);
    four = combine(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
    return combine(four, __builtin_shufflevector(four, four, 1, 0, 3, 2))[0];
}

// Exchanges lanes 0 and 1, 2 and 3, and so on.
template <class Vector>
INLINE Vector swap_neighbours(Vector value) {
    return [&]<int... LANE>(std::integer_sequence<int, LANE...>) {
        return __builtin_shufflevector(value, value, (LANE ^ 1)...);
    }(std::make_integer_sequence<int, sizeof(Vector) / 4>{});
}

template <class Vector>
INLINE auto sum_of(Vector value) {
    return reduce(value, [](auto a, auto b) { return a + b; });
}

INLINE float max_of(Floats value) {
    return reduce(value, [](auto a, auto b) { return a > b ? a : b; });
}

}  // namespace visum
