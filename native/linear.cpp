// Linear layers, in two phases: normalise and round the input rows, then multiply and finish each tile in one go.
#include "engine.h"
#include "functions.h"
#include "rows.h"
#include "tiles.h"

namespace visum {
namespace {

// A task's weights stay in the second-level cache while its rows stream past. 256 KiB fits every AVX2 CPU's.
constexpr int64_t TASK_WEIGHT_BYTES = 256 << 10;
constexpr int64_t TASK_ROWS = 1200;  // bounds a task's time, and so the wait for a pause
constexpr int TASKS_PER_THREAD = 6;

enum Encoding { FLOATS, WORDS, BYTES, ENCODINGS };

using Tile = void (*)(const uint8_t* rows, int64_t stride, const uint8_t* strip, int inputs, TileSums& out);

// How one matrix is multiplied.
struct Method {
    Encoding encoding;
    int64_t strip_bytes;
    int height;
    Tile tiles[TILE_ROWS];  // by the number of rows, less one
    void (*widen)(const uint8_t* strip, int inputs, float* to);
};

template <class Format>
Method method_for(int inputs, bool exact) {
    Method method{exact              ? FLOATS
                  : IS_FLOAT<Format> ? WORDS
                                     : BYTES,
                  strip_bytes<Format>(inputs, exact),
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
            method.widen = widen_strip<Format>;
        } else {
            with_height<BYTE_TILE_ROWS>(rows, [&](auto height) { tile = byte_tile<Format, height()>; });
            method.height = BYTE_TILE_ROWS;
        }
    }
    return method;
}

// Odd multiples of a cache line, so that a tile's rows fall into different sets.
int64_t row_stride(Encoding encoding, int64_t inputs) {
    const int64_t bytes[] = {4 * inputs, 2 * inputs + 8 * divide_up(inputs, WordChunks::CHUNK),
                             inputs / GROUP * int64_t(sizeof(ByteGroup))};
    return round_up(bytes[encoding], 64) | 64;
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

void encode_row(Encoding encoding, const float* values, int inputs, uint8_t* to) {
    if (encoding == FLOATS) {
        std::memcpy(to, values, size_t(inputs) * sizeof(float));
    } else if (encoding == WORDS) {
        for (int first = 0; first < inputs; first += WordChunks::CHUNK) {
            const int count = std::min(WordChunks::CHUNK, inputs - first);
            uint8_t* trailer = to + 2 * inputs + 8 * (first / WordChunks::CHUNK);
            store(trailer, quantise_words(values + first, count, WordChunks::INPUT_LEVELS, to + 2 * first));
            store(trailer + 4, own_products(to + 2 * first, count));
        }
    } else {
        for (int group = 0; group < inputs / GROUP; group++) {
            quantise_group(values + group * GROUP, reinterpret_cast<ByteGroup*>(to)[group]);
        }
    }
}

class Layer {
  public:
    Layer(Run& run, const Op& op)
        : run_(run), op_(op), x_(run.value(op.x)), out_(run.value(op.out)), inputs_(int(round_up(x_.width, GROUP))) {
        for (int m = 0; m < op.matrix_count; m++) {
            methods_[m] = with_format(op.matrices[m].type,
                                      [&]<class Format>(Format) { return method_for<Format>(inputs_, run.exact); });
            strides_[methods_[m].encoding] = row_stride(methods_[m].encoding, inputs_);
        }
        const int64_t rows = x_.rows + 1;
        encoded_[FLOATS] = run.shared(rows * (strides_[FLOATS] + strides_[WORDS] + strides_[BYTES]));
        encoded_[WORDS] = encoded_[FLOATS] + rows * strides_[FLOATS];
        encoded_[BYTES] = encoded_[WORDS] + rows * strides_[WORDS];
    }

    void encode_inputs() {
        run_.each_row(x_.rows, inputs_, 4 * int64_t(inputs_), [&](int64_t row, uint8_t* scratch) {
            const float* values = x_.row(row);
            if (op_.norm.weight || inputs_ > x_.width) {
                float* staged = reinterpret_cast<float*>(scratch);
                if (op_.norm.weight) normalise(values, x_.width, op_.norm, staged);
                else std::copy_n(values, x_.width, staged);
                std::fill(staged + x_.width, staged + inputs_, 0.0f);
                values = staged;
            }
            for (Encoding encoding : {FLOATS, WORDS, BYTES}) {
                const int64_t stride = strides_[encoding];
                if (!stride) continue;
                uint8_t* to = encoded_[encoding] + row * stride;
                encode_row(encoding, values, inputs_, to);
                if (row == x_.rows - 1 && row > 1) std::memset(to + stride, 0, size_t(stride));  // the spare row
            }
        });
    }

    template <Activation ACTIVATION>
    void multiply() {
        // A gated layer walks its two matrices together; otherwise their strips are numbered one after another.
        const int sides = op_.gated ? 2 : 1;
        int64_t strips = 0;
        for (int m = 0; m < op_.matrix_count; m += sides) strips += divide_up(op_.matrices[m].rows, STRIP);
        const int64_t wide_bytes = int64_t(inputs_) * LINE, bytes = run_.exact ? wide_bytes : methods_[0].strip_bytes;
        const int64_t wanted = int64_t(TASKS_PER_THREAD) * run_.threads();
        const int64_t fit = std::max<int64_t>(1, TASK_WEIGHT_BYTES / (bytes * sides));
        const int64_t per_task = std::clamp<int64_t>(strips / wanted, 1, fit), columns = divide_up(strips, per_task);
        const int64_t bands =
            std::max(divide_up(x_.rows, TASK_ROWS), std::min(divide_up(wanted, columns), divide_up(x_.rows, 48)));
        const int64_t band_rows = round_up(divide_up(x_.rows, bands), 12);

        const int64_t scratch_bytes = run_.exact ? per_task * sides * wide_bytes : 0;
        run_.parallel(columns * divide_up(x_.rows, band_rows), scratch_bytes, [&](int task, uint8_t* scratch) {
            const int64_t first_row = task / columns * band_rows, end_row = std::min(first_row + band_rows, x_.rows);
            int64_t first = task % columns * per_task, end = first + per_task, column = 0;
            for (int m = 0; m < op_.matrix_count; m += sides) {
                const int64_t own = divide_up(op_.matrices[m].rows, STRIP);
                if (first < own && end > 0) {
                    multiply_strips<ACTIVATION>(m, std::max<int64_t>(first, 0), std::min(end, own), column, first_row,
                                                end_row, scratch);
                }
                first -= own, end -= own, column += op_.matrices[m].rows;
            }
        });
    }

  private:
    template <Activation ACTIVATION>
    void multiply_strips(int m, int64_t first, int64_t end, int64_t column, int64_t first_row, int64_t end_row,
                         uint8_t* scratch) const {
        const int sides = op_.gated ? 2 : 1;
        const uint8_t* strips[2];
        int64_t strip_bytes[2];
        int height = TILE_ROWS;
        for (int side = 0; side < sides; side++) {
            const Method& method = methods_[m + side];
            strip_bytes[side] = method.strip_bytes;
            strips[side] = op_.matrices[m + side].data + first * method.strip_bytes;
            height = std::min(height, method.height);
            if (!method.widen) continue;
            method.widen(strips[side], int(end - first) * inputs_, reinterpret_cast<float*>(scratch));
            strips[side] = scratch, strip_bytes[side] = int64_t(inputs_) * LINE;
            scratch += (end - first) * strip_bytes[side];
        }
        alignas(64) TileSums sums[2];
        for (int64_t row = first_row; row < end_row; row += height) {
            const int rows = int(std::min<int64_t>(height, end_row - row));
            for (int64_t strip = first; strip < end; strip++) {
                prefetch_results(row, rows, column + strip * STRIP);
                for (int side = 0; side < sides; side++) {
                    const Method& method = methods_[m + side];
                    const int64_t stride = strides_[method.encoding];
                    method.tiles[rows - 1](encoded_[method.encoding] + row * stride, stride,
                                           strips[side] + (strip - first) * strip_bytes[side], inputs_, sums[side]);
                }
                finish<ACTIVATION>(sums, m, strip * STRIP, column, row, rows);
            }
        }
    }

    INLINE void prefetch_results(int64_t row, int rows, int64_t column) const {
        for (int r = 0; r < rows; r++) {
            for (int line = 0; line < STRIP; line += 16) __builtin_prefetch(out_.row(row + r) + column + line, 1);
        }
    }

    template <Activation ACTIVATION>
    INLINE void finish(const TileSums (&sums)[2], int m, int64_t output, int64_t column, int64_t row, int rows) const {
        const auto bias = [&](int side, int i) {
            const float* values = op_.matrices[m + side].bias;
            return values ? load(values + output + i) : Floats{};
        };
        for (int i = 0; i < STRIP; i += LANES) {
            const int64_t count = op_.matrices[m].rows - output - i, place = column + output + i;
            if (count <= 0) break;
            const Floats first_bias = bias(0, i), second_bias = op_.gated ? bias(1, i) : Floats{};
            for (int r = 0; r < rows; r++) {
                Floats value = activate<ACTIVATION>(load(&sums[0][r][i]) + first_bias);
                if (op_.gated) value *= load(&sums[1][r][i]) + second_bias;
                value *= op_.scale;
                if (op_.second >= 0) value += load_some(run_.value(op_.second).row(row + r) + place, count);
                store_some(out_.row(row + r) + place, value, count);
            }
        }
    }

    Run& run_;
    const Op& op_;
    const Value &x_, &out_;
    const int inputs_;
    Method methods_[3];
    int64_t strides_[ENCODINGS] = {};
    uint8_t* encoded_[ENCODINGS];
};

}  // namespace

void linear(Run& run, const Op& op) {
    Layer layer(run, op);
    layer.encode_inputs();
    switch (op.activation) {
        case GELU: return layer.multiply<GELU>();
        case GELU_TANH: return layer.multiply<GELU_TANH>();
        case QUICK_GELU: return layer.multiply<QUICK_GELU>();
        case SILU: return layer.multiply<SILU>();
        default: return layer.multiply<IDENTITY>();
    }
}

}  // namespace visum
