#include "methods.h"

#include "rows.h"

namespace visum {
namespace {

template <class Format>
Method format_method(int inputs, bool exact) {
    Method method{exact              ? FLOATS
                  : IS_FLOAT<Format> ? WORDS
                                     : BYTES,
                  panel_bytes<Format>(inputs, exact),
                  TILE_ROWS,
                  {},
                  nullptr};
    for (int rows = 1; rows <= TILE_ROWS; rows++) {
        Tile& tile = method.tiles[rows - 1];
        if constexpr (IS_FLOAT<Format>) {
            if (exact) with_height(rows, [&](auto height) { tile = float_tile<Format, height()>; });
            else with_height<WordDot::HEIGHT>(rows, [&](auto height) { tile = word_tile<height()>; });
            method.height = exact ? FloatDot::HEIGHT : WordDot::HEIGHT;
        } else if (exact) {
            with_height(rows, [&](auto height) { tile = float_tile<F32, height()>; });
            method.widen = widen_panel<Format>;
        } else {
            with_height<BYTE_TILE_ROWS>(rows, [&](auto height) { tile = byte_tile<Format, height()>; });
            method.height = BYTE_TILE_ROWS;
        }
    }
    return method;
}

INLINE void quantise_group(const float* values, ByteGroup& group) {
    constexpr int COUNT = GROUP / LANES;
    Floats largest{};
    // Compared as integers, a NaN is the largest, and so reaches the scale and the result.
    UNROLL for (int v = 0; v < COUNT; v++) {
        const Ints magnitude = Ints(byte_extent(load(values + v * LANES)));
        largest = Floats(magnitude > Ints(largest) ? magnitude : Ints(largest));
    }
    const int32_t peak = reduce(Ints(largest), [](auto a, auto b) { return a > b ? a : b; });
    const float step = level_step(std::bit_cast<float>(peak), 127), inverse = 1 / step;
    Bits halves{};  // each lane sums the first half in its upper 16 bits and the whole group in its lower
    UNROLL for (int v = 0; v < COUNT; v++) {
        const Ints levels = round_to_int(load(values + v * LANES) * inverse);
        store_bytes(group.levels + v * LANES, levels);
        halves += v < COUNT / 2 ? Bits(levels) + (Bits(levels) << 16) : Bits(levels);
    }
    const uint32_t both = sum_of(halves);
    const int32_t sum = int16_t(both), low_sum = int16_t((both - uint32_t(sum)) >> 16);
    group.scale = step;
    group.negated_sum = float(-sum) * step;
    group.correction = -128 * sum;
    group.low_correction = -128 * low_sum;
}

}  // namespace

Method method_for(int type, int inputs, bool exact) {
    return with_format(type, [&]<class Format>(Format) { return format_method<Format>(inputs, exact); });
}

// Odd multiples of a cache line, so that a tile's rows fall into different sets.
int64_t row_stride(Encoding encoding, int64_t inputs) {
    const int64_t bytes[] = {4 * inputs, 2 * inputs + 8 * divide_up(inputs, WordChunks::CHUNK),
                             inputs / GROUP * int64_t(sizeof(ByteGroup))};
    return round_up(bytes[encoding], 64) | 64;
}

void encode_row(Encoding encoding, const float* values, int inputs, uint8_t* to) {
    if (encoding == FLOATS) {
        std::memcpy(to, values, size_t(inputs) * sizeof(float));
    } else if (encoding == WORDS) {
        for (int first = 0; first < inputs; first += WordChunks::CHUNK) {
            const int count = std::min(WordChunks::CHUNK, inputs - first);
            uint8_t* trailer = to + 2 * inputs + 8 * (first / WordChunks::CHUNK);
            store(trailer, quantise_words(values + first, count, WordChunks::INPUT_LEVELS, to + 2 * first));
            store(trailer + 4, winograd_term(to + 2 * first, count));
        }
    } else {
        for (int group = 0; group < inputs / GROUP; group++) {
            quantise_group(values + group * GROUP, reinterpret_cast<ByteGroup*>(to)[group]);
        }
    }
}

}  // namespace visum
