#include "methods.h"

#include "byte_tiles.h"
#ifdef VISUM_I8MM
#include "i8mm_tile.h"
#endif

namespace visum {
namespace {

constexpr int UNPACKED_ROWS = 9;
#ifdef VISUM_I8MM
constexpr bool HAS_MATRIX_UNIT = true;
#else
constexpr bool HAS_MATRIX_UNIT = false;
#endif

// tile(height) gives the function for each height that with_height chooses.
template <int TALLEST = TILE_ROWS, class Choose>
Method with_tiles(Encoding encoding, int64_t panel_bytes, const Choose& tile) {
    Method method{encoding, panel_bytes, TALLEST, {}, nullptr, 0};
    for (int rows = 1; rows <= TALLEST; rows++) {
        with_height<TALLEST>(rows, [&](auto height) { method.tiles[rows - 1] = tile(height); });
    }
    return method;
}

// Unpacking pays from UNPACKED_ROWS on, so a lone row is rare there, and goes with the spare one.
template <class Format>
Method unpacking(int inputs, int64_t bytes) {
    using Wide = UnpackedOf<Format>;
#ifdef VISUM_I8MM
    Method method = with_tiles(BYTES, bytes, [](auto height) { return i8mm_tile<Wide, std::max(2, height())>; });
    method.unpack = unpack_panel<Format, pair_outputs>;
#else
    Method method =
        with_tiles<BYTE_TILE_ROWS>(BYTES, bytes, [](auto height) { return byte_tile<Wide, std::max(2, height())>; });
    method.unpack = unpack_panel<Format>;
#endif
    method.unpacked_bytes = panel_bytes<Wide>(inputs, false);
    return method;
}

template <class Format>
Method format_method(int inputs, bool exact, int64_t rows) {
    const int64_t bytes = panel_bytes<Format>(inputs, exact);
    if constexpr (IS_FLOAT<Format>) {
#ifdef WORD_PRODUCTS
        if (!exact) return with_tiles(WORDS, bytes, [](auto height) { return word_tile<height()>; });
#endif
        return with_tiles(FLOATS, bytes, [](auto height) { return float_tile<Format, height()>; });
    } else if (exact) {
        Method method = with_tiles(FLOATS, bytes, [](auto height) { return float_tile<F32, height()>; });
        method.unpack = widen_panel<Format>, method.unpacked_bytes = int64_t(inputs) * LINE;
        return method;
    } else if constexpr (std::is_same_v<Format, Q8_0> && !HAS_MATRIX_UNIT) {  // there is nothing to unpack
        return with_tiles<BYTE_TILE_ROWS>(BYTES, bytes, [](auto height) { return byte_tile<Format, height()>; });
    } else {
        if (rows >= UNPACKED_ROWS) return unpacking<Format>(inputs, bytes);
        return with_tiles<4>(BYTES, bytes, [](auto height) { return byte_tile<Format, height()>; });
    }
}

}  // namespace

Method method_for(int type, int inputs, bool exact, int64_t rows) {
    return with_format(type, [&]<class Format>(Format) { return format_method<Format>(inputs, exact, rows); });
}

// Odd multiples of a cache line, so that a tile's rows fall into different sets.
int64_t row_stride(Encoding encoding, int64_t inputs) {
    const int64_t bytes[] = {4 * inputs, 2 * inputs + 4 * divide_up(inputs, WordChunks::CHUNK),
                             inputs / GROUP * int64_t(sizeof(ByteGroup))};
    return round_up(bytes[encoding], 64) | 64;
}

void encode_row(Encoding encoding, const float* values, int inputs, uint8_t* to) {
    if (encoding == FLOATS) {
        std::memcpy(to, values, size_t(inputs) * sizeof(float));
    } else if (encoding == WORDS) {
        for (int first = 0; first < inputs; first += WordChunks::CHUNK) {
            const int count = std::min(WordChunks::CHUNK, inputs - first);
            const float scale = quantise_words(values + first, count, WordChunks::INPUT_LEVELS, to + 2 * first);
            store(to + 2 * inputs + 4 * (first / WordChunks::CHUNK), scale);
        }
    } else {
        for (int group = 0; group < inputs / GROUP; group++) {
            quantise_group(values + group * GROUP, reinterpret_cast<ByteGroup*>(to)[group]);
        }
    }
}

}  // namespace visum
