// Any little-endian CPU: four lanes, in whatever the compiler makes of them.
#pragma once

namespace visum {

constexpr int TILE_VECTORS = 2, BYTE_TILE_ROWS = 4;
constexpr int BYTE_BIAS = 0;
constexpr bool NARROW_SUMS = false;

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

INLINE Ints round_to_int(Floats value) {
    const Floats shifter = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
    return Ints(Bits(value + shifter) - Bits(shifter));
}

template <class Narrow>
INLINE Ints load_narrow(const void* from) {
    typedef Narrow Vector __attribute__((vector_size(sizeof(Narrow) * LANES)));
    return __builtin_convertvector(load<Vector>(from), Ints);
}

template <class Narrow>
INLINE void store_narrow(void* to, Ints value) {
    typedef Narrow Vector __attribute__((vector_size(sizeof(Narrow) * LANES)));
    store(to, __builtin_convertvector(value, Vector));
}

INLINE Ints load_words(const void* from) { return load_narrow<uint16_t>(from); }
INLINE Ints load_bytes(const void* from) { return load_narrow<uint8_t>(from); }
INLINE Ints load_signed_bytes(const void* from) { return load_narrow<int8_t>(from); }
INLINE void store_words(void* to, Ints value) { store_narrow<uint16_t>(to, value); }
INLINE void store_bytes(void* to, Ints value) { store_narrow<uint8_t>(to, value); }

// A half's fields, moved to a float's places, are its value times 2^-112.
INLINE Floats load_halves(const void* from) {
    const Bits half = Bits(load_words(from)), magnitude = (half & 0x7fffu) << 13;
    const Bits not_finite = Bits(magnitude >= 0x0f800000u) & 0x7f800000u;
    return Floats(Bits(Floats(magnitude) * 0x1p112f) | not_finite | (half & 0x8000u) << 16);
}

INLINE void store_halves(void* to, Floats value) {
    const Bits scaled = Bits(abs(value) * 0x1p-112f), rounded = (scaled + 0xfffu + (scaled >> 13 & 1u)) >> 13;
    const Bits not_finite = scaled > 0x7f800000u ? Bits{} + 0x7e00u : Bits{} + 0x7c00u;
    store_words(to, Ints((rounded > 0x7c00u ? not_finite : rounded) | (Bits(value) >> 16 & 0x8000u)));
}

INLINE Ints lookup(const uint8_t* table, Ints indexes) {
    uint8_t bytes[4 * LANES];
    store(bytes, indexes);
    for (uint8_t& byte : bytes) byte = table[byte];
    return load<Ints>(bytes);
}

INLINE Words low_bytes(Ints quads) { return Words(Bits(quads) << 8 & 0xff00ff00u) >> 8; }

template <int COUNT>
INLINE void dot_bytes(Ints (&sums)[COUNT], const Ints (&weights)[COUNT], Ints inputs) {
    UNROLL for (int v = 0; v < COUNT; v++) {
        const Words even = low_bytes(weights[v]) * low_bytes(inputs);
        const Bits pairs = Bits(Pairs(even) + Pairs((Words(weights[v]) >> 8) * (Words(inputs) >> 8)));
        sums[v] += (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
    }
}

INLINE Ints widen_sums(Ints sums) { return sums; }

}  // namespace visum
