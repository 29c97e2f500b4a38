// Steps on one row that several kernels share.
#pragma once
#include <cmath>

#include "api.h"
#include "simd.h"

namespace visum {

// One run of `norm.size` values. `to` may be `from`.
inline void normalise(const float* from, const Normalisation& norm, float* to) {
    const int64_t count = norm.size;
    Floats total{}, squares{};
    if (norm.centred) {
        for (int64_t i = 0; i < count; i += LANES) total += load_some(from + i, count - i);
    }
    const float mean = sum_of(total) / float(count);
    for (int64_t i = 0; i < count; i += LANES) {
        const Floats centred = load_some(from + i, count - i, mean) - mean;
        squares = fma(centred, centred, squares);
    }
    const float factor = 1 / std::sqrt(sum_of(squares) / float(count) + norm.eps);
    for (int64_t i = 0; i < count; i += LANES) {
        Floats value = (load_some(from + i, count - i) - mean) * factor;
        if (norm.weight) value *= load_some(norm.weight + i, count - i);
        if (norm.bias) value += load_some(norm.bias + i, count - i);
        store_some(to + i, value, count - i);
    }
}

// RoPE on the start of one head. Angle i of `half` turns dimensions 2i and 2i + 1 if ADJACENT, else i and i + half.
template <bool ADJACENT>
void rotate(float* __restrict head, int half, const float* __restrict rotation) {
    for (int i = 0; i < half; i++) {
        float &first = head[ADJACENT ? 2 * i : i], &second = head[ADJACENT ? 2 * i + 1 : half + i];
        const float cos = rotation[i], sin = rotation[half + i], turned = first * cos - second * sin;
        second = second * cos + first * sin;
        first = turned;
    }
}

// Does nothing if there is no rotation.
inline void rotate(float* head, const Value& rotation, int64_t row, bool adjacent) {
    if (rotation.width) (adjacent ? rotate<true> : rotate<false>)(head, int(rotation.width / 2), rotation.row(row));
}

// The step between integer levels that reach `largest`. It is never zero, so that it can be divided by.
template <class T>
INLINE T level_step(T largest, int levels) {
    return largest * (1.0f / float(levels)) + 1e-30f;
}

// Rounds `count` values, a multiple of LANES, to int16 within ±levels. Returns the scale that undoes it; a value that
// is not finite makes the scale so too.
inline float quantise_words(const float* from, int count, int levels, void* to) {
    Floats largest{}, poison{};
    for (int i = 0; i < count; i += LANES) {
        largest = max(largest, abs(load(from + i)));
        poison += load(from + i);
    }
    const float step = level_step(max_of(largest), levels), inverse = 1 / step;
    for (int i = 0; i < count; i += LANES) {
        store_words(static_cast<int16_t*>(to) + i, round_to_int(load(from + i) * inverse));
    }
    return step + sum_of(poison) * 0;
}

}  // namespace visum
