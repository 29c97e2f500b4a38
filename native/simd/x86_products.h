// Integer products on x86, at either vector width.
#pragma once

namespace visum {

constexpr int BYTE_BIAS = 128;  // 8-bit products want unsigned weights

#ifdef VISUM_VNNI

// Written as assembly because, given the intrinsics, GCC copies every accumulator before and after each product.
INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
    asm(VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

template <int LARGEST>
INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
    asm(VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}

INLINE Floats byte_extent(Floats values) { return abs(values); }
constexpr int narrow_steps(int) { return 0; }
INLINE Ints widen_sums(Ints sums) { return sums; }

#else

// Stops the compiler from regrouping a tile's integer additions, which would spill its registers.
INLINE Ints in_order(Ints sums) {
    asm volatile("" : "+v"(sums));
    return sums;
}

// These sums live across a loop, where GCC would copy each of them at every step.
INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
    asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(word_pair_products(a, b)));
    return sums;
}

INLINE Ints widen_sums(Ints sums) { return word_pair_products(sums, splat(0x00010001)); }

// vpmaddubsw saturates the sum of two neighbouring products at 16 bits. Inputs are therefore scaled so that the sum of
// two neighbours fits a byte too, which is at most 128 after rounding, and 128 * 255 is safe.
INLINE Floats byte_extent(Floats values) { return max(abs(values), abs(values + swap_neighbours(values))); }

constexpr int narrow_steps(int largest) { return largest > 127 ? 0 : int(std::bit_floor(32767u / (128u * largest))); }

template <int LARGEST>
INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
    const Ints pairs = byte_pair_products(weights, inputs);
    if constexpr (narrow_steps(LARGEST) > 0) return in_order(Ints(Pairs(sums) + Pairs(pairs)));
    return in_order(sums + widen_sums(pairs));
}

#endif

}  // namespace visum
