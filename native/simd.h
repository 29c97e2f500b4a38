// The vector layer. Arithmetic comes from the compiler's vector extensions; each file in simd/ adds the rest:
//
//   fma, max, round_to_int      load_halves, store_halves     load_bytes, load_signed_bytes, load_words
//   store_words, store_bytes    narrow lanes that fit         lookup: a 16-entry byte table
//   dot_words                   adds the products of each lane's two int16
//   dot_bytes<LARGEST>          adds the products of each lane's four weights (0 to LARGEST) and four int8.
//                               LARGEST = 255 stands for full-range weights, stored as int8 plus BYTE_BIAS.
//   narrow_steps(largest)       if not 0, dot_bytes sums in 16 bits, and needs widen_sums after this many steps
//   byte_extent                 the magnitudes that must fit a byte when inputs are rounded
//   WINOGRAD             whether 16-bit tiles trade half their multiplications for additions (see microkernels.h)
//   TILE_VECTORS, BYTE_TILE_ROWS    the tile that fits the registers
#pragma once
#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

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

// Combines the lanes by halves.
template <class Vector, class Combine>
INLINE auto reduce(Vector value, Combine combine) {
    constexpr int count = sizeof(Vector) / 4;
    if constexpr (count == 16) {
        return reduce(combine(__builtin_shufflevector(value, value, 0, 1, 2, 3, 4, 5, 6, 7),
                              __builtin_shufflevector(value, value, 8, 9, 10, 11, 12, 13, 14, 15)),
                      combine);
    } else if constexpr (count == 8) {
        return reduce(combine(__builtin_shufflevector(value, value, 0, 1, 2, 3),
                              __builtin_shufflevector(value, value, 4, 5, 6, 7)),
                      combine);
    } else {
        value = combine(value, __builtin_shufflevector(value, value, 2, 3, 0, 1));
        return combine(value, __builtin_shufflevector(value, value, 1, 0, 3, 2))[0];
    }
}

template <class Vector>
INLINE auto sum_of(Vector value) {
    return reduce(value, [](auto a, auto b) { return a + b; });
}

INLINE float max_of(Floats value) {
    return reduce(value, [](auto a, auto b) { return a > b ? a : b; });
}

// Two int16 in each lane, `low` first in memory.
INLINE Ints pair_words(Ints low, Ints high) { return Ints((Bits(low) & 0xffffu) | Bits(high) << 16); }

}  // namespace visum
