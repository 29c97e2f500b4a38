// Integer products on x86, at either vector width.
#pragma once

#define WORD_PRODUCTS

namespace visum {

constexpr int BYTE_BIAS = 128;  // 8-bit products want unsigned weights

#ifdef VISUM_VNNI

constexpr bool NARROW_SUMS = false;

// Written as assembly because, given the intrinsics, GCC copies every accumulator before and after each product.
INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
    asm(VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

template <int COUNT>
INLINE void dot_bytes(Ints (&sums)[COUNT], const Ints (&weights)[COUNT], Ints inputs) {
    UNROLL for (int v = 0; v < COUNT; v++) {
        Ints sum = sums[v];
        asm(VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights[v]), "v"(inputs));
        sums[v] = sum;
    }
}

INLINE Ints widen_sums(Ints sums) { return sums; }

#else

// Widening each product would double the multiplications. ByteGroup's rounding keeps the narrow sums in range.
constexpr bool NARROW_SUMS = true;

// Stops the compiler from regrouping a tile's integer operations, which would spill its registers.
INLINE Ints in_order(Ints value) {
    asm volatile("" : "+v"(value));
    return value;
}

// These sums live across a loop, where GCC would copy each of them at every step.
INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
    asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(word_pair_products(a, b)));
    return sums;
}

// Two products and then two additions: taken in turns, they share Zen's ports less well.
template <int COUNT>
INLINE void dot_bytes(Ints (&sums)[COUNT], const Ints (&weights)[COUNT], Ints inputs) {
    UNROLL for (int v = 0; v < COUNT; v += 2) {
        const Ints first = in_order(byte_pair_products(weights[v], inputs));
        const Ints second = in_order(byte_pair_products(weights[v + 1], inputs));
        sums[v] = in_order(Ints(Pairs(sums[v]) + Pairs(first)));
        sums[v + 1] = in_order(Ints(Pairs(sums[v + 1]) + Pairs(second)));
    }
}

INLINE Ints widen_sums(Ints sums) { return word_pair_products(sums, splat(0x00010001)); }

#endif

}  // namespace visum
