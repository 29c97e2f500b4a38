// Elementary functions on vectors.
#pragma once
#include "api.h"
#include "simd.h"

namespace visum {

constexpr float LOG2_E = 1.44269504f;

// 2^x for x up to 127, to a relative 2e-7. It stays at 2^-100 below that, clear of denormals.
INLINE Floats exp2(Floats x) {
    x = max(splat(-100.0f), x);
    const Floats shifter = splat(0x1.8p23f), shifted = x + shifter, fraction = x - (shifted - shifter);
    Floats power = splat(1.5403530e-4f);
    UNROLL for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.0f}) {
        power = fma(power, fraction, splat(term));
    }
    return power * Floats((Bits(shifted) + 127u) << 23);
}

// A constant times 2^x, to a relative 1e-4. A NaN can get lost.
INLINE Floats rough_exp2(Floats x, float factor) {
    x = max(splat(-100.0f), x);
    const Floats shifter = splat(0x1.8p23f), shifted = x + shifter, fraction = x - (shifted - shifter);
    Floats power = splat(0.05517167f * factor);
    UNROLL for (float term : {0.24261112f, 0.69326099f, 0.99992807f}) power =
        fma(power, fraction, splat(term * factor));
    return Floats(Bits(power) + (Bits(shifted) << 23));
}

// x * sigmoid(gate)
INLINE Floats gated_by(Floats x, Floats gate) { return x / (1.0f + exp2(-max(splat(-60.0f), gate * LOG2_E))); }

// With Abramowitz and Stegun's formula 7.1.26 for erfc, which is good to 1.5e-7.
INLINE Floats gelu(Floats x) {
    const Floats t = 1.0f / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1.0f));
    Floats series = splat(1.061405429f);
    UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        series = fma(series, t, splat(term));
    }
    const Floats tail = 0.5f * series * t * exp2(x * x * (-0.5f * LOG2_E));
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

template <Activation ACTIVATION>
INLINE Floats activate(Floats x) {
    if constexpr (ACTIVATION == GELU) return gelu(x);
    if constexpr (ACTIVATION == GELU_TANH) return gated_by(x, x * fma(x * x, splat(0.07135481f), splat(1.5957691f)));
    if constexpr (ACTIVATION == QUICK_GELU) return gated_by(x, 1.702f * x);
    if constexpr (ACTIVATION == SIGMOID) return gated_by(splat(1.0f), x);
    if constexpr (ACTIVATION == SILU) return gated_by(x, x);
    if constexpr (ACTIVATION == TANH) return gated_by(splat(2.0f), x + x) - 1.0f;
    return x;
}

// Calls visit.operator()<ACTIVATION>(). It throws for an unknown activation, so no task may call it.
template <class Visit>
void with_activation(Activation activation, const Visit& visit) {
    switch (activation) {
        case IDENTITY: return visit.template operator()<IDENTITY>();
        case GELU: return visit.template operator()<GELU>();
        case GELU_TANH: return visit.template operator()<GELU_TANH>();
        case QUICK_GELU: return visit.template operator()<QUICK_GELU>();
        case SIGMOID: return visit.template operator()<SIGMOID>();
        case SILU: return visit.template operator()<SILU>();
        case TANH: return visit.template operator()<TANH>();
    }
    throw Unsupported{};
}

}  // namespace visum
