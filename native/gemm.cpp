// The GEMM of linear layers, in two phases: normalise and round the input rows, then multiply and finish each tile in
// one go.
#include "engine.h"
#include "functions.h"
#include "methods.h"
#include "rows.h"

namespace visum {
namespace {

// A task's weights stay in the second-level cache while its rows stream past. 256 KiB fits every AVX2 CPU's.
constexpr int64_t TASK_WEIGHT_BYTES = 256 << 10;
// Many rows are cut into bands of about this many. A thread then mostly reads the rows that it has itself encoded.
constexpr int64_t BAND_ROWS = 240;
constexpr int TASKS_PER_THREAD = 12;
constexpr int64_t FEW_ROWS = 36;  // all of them go through one panel before the next is read

class Gemm {
  public:
    Gemm(Run& run, const Linear& op)
        : run_(run),
          op_(op),
          x_(run.value(op.x)),
          out_(run.value(op.out)),
          residual_(run.value(op.residual)),
          inputs_(int(round_up(x_.width, GROUP))) {
        for (int m = 0; m < op.matrix_count; m++) {
            methods_[m] = method_for(op.matrices[m].type, inputs_, run.exact, x_.rows);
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
            if (op_.norm.size || inputs_ > x_.width) {
                float* staged = reinterpret_cast<float*>(scratch);
                if (op_.norm.size) normalise(values, op_.norm, staged);
                else std::copy_n(values, x_.width, staged);
                std::fill(staged + x_.width, staged + inputs_, 0.0f);
                values = staged;
            }
            for (Encoding encoding : {FLOATS, WORDS, BYTES}) {
                const int64_t stride = strides_[encoding];
                if (!stride) continue;
                uint8_t* to = encoded_[encoding] + row * stride;
                encode_row(encoding, values, inputs_, to);
                if (row == x_.rows - 1 && row) std::memset(to + stride, 0, size_t(stride));  // the spare row
            }
        });
    }

    template <Activation ACTIVATION>
    void multiply() {
        // A gated layer walks its two matrices together; otherwise their panels are numbered one after another.
        const int sides = op_.gated ? 2 : 1;
        int64_t panels = 0;
        for (int m = 0; m < op_.matrix_count; m += sides) panels += divide_up(op_.matrices[m].rows, PANEL);
        int64_t bytes = 0, unpacked_bytes = 0;
        for (int m = 0; m < op_.matrix_count; m++) {
            bytes = std::max(bytes, methods_[m].prepared_bytes());
            unpacked_bytes = std::max(unpacked_bytes, methods_[m].unpacked_bytes);
        }
        const int64_t wanted = int64_t(TASKS_PER_THREAD) * run_.threads();
        const int64_t fit = std::max<int64_t>(1, TASK_WEIGHT_BYTES / (bytes * sides));
        const int64_t per_task = std::clamp<int64_t>(panels / wanted, 1, fit), columns = divide_up(panels, per_task);
        const int64_t bands =
            std::max(x_.rows / BAND_ROWS, std::min(divide_up(wanted, 2 * columns), divide_up(x_.rows, 48)));
        const int64_t band_rows = round_up(divide_up(x_.rows, bands), 12), at_once = x_.rows > FEW_ROWS ? per_task : 1;

        const int64_t scratch_bytes = at_once * sides * unpacked_bytes;
        run_.parallel(columns * divide_up(x_.rows, band_rows), scratch_bytes, [&](int task, uint8_t* scratch) {
            const int64_t first_row = task / columns * band_rows, end_row = std::min(first_row + band_rows, x_.rows);
            int64_t first = task % columns * per_task, end = first + per_task, column = 0;
            for (int m = 0; m < op_.matrix_count; m += sides) {
                const int64_t own = divide_up(op_.matrices[m].rows, PANEL);
                for (int64_t panel = std::max<int64_t>(first, 0); panel < std::min(end, own); panel += at_once) {
                    multiply_panels<ACTIVATION>(m, panel, std::min({panel + at_once, end, own}), column, first_row,
                                                end_row, scratch);
                }
                first -= own, end -= own, column += op_.matrices[m].rows;
            }
        });
    }

  private:
    template <Activation ACTIVATION>
    void multiply_panels(int m, int64_t first, int64_t end, int64_t column, int64_t first_row, int64_t end_row,
                         uint8_t* scratch) const {
        const int sides = op_.gated ? 2 : 1;
        const uint8_t *packed[2], *prepared[2];
        int height = TILE_ROWS;
        for (int side = 0; side < sides; side++) {
            const Method& method = methods_[m + side];
            packed[side] = op_.matrices[m + side].data + first * method.panel_bytes;
            prepared[side] = method.prepare(packed[side], end - first, inputs_, scratch);
            scratch += (end - first) * method.unpacked_bytes;
            height = std::min(height, method.height);
        }
        alignas(64) TileSums sums[2];
        for (int64_t row = first_row; row < end_row; row += height) {
            const int rows = int(std::min<int64_t>(height, end_row - row));
            for (int64_t panel = 0; panel < end - first; panel++) {
                prefetch_results(row, rows, column + (first + panel) * PANEL);
                for (int side = 0; side < sides; side++) {
                    const Method& method = methods_[m + side];
                    const int64_t stride = strides_[method.encoding];
                    // The pool gives a thread a run of tasks, so the panels after these are likely to be its next.
                    const uint8_t *own = packed[side] + panel * method.panel_bytes,
                                  *next = own + (end - first) * method.panel_bytes;
                    method.tiles[rows - 1](encoded_[method.encoding] + row * stride, stride,
                                           prepared[side] + panel * method.prepared_bytes(), inputs_,
                                           method.lookahead(own, next, row - first_row, end_row - first_row),
                                           sums[side]);
                }
                finish<ACTIVATION>(sums, m, (first + panel) * PANEL, column, row, rows);
            }
        }
    }

    INLINE void prefetch_results(int64_t row, int rows, int64_t column) const {
        for (int r = 0; r < rows; r++) {
            for (int line = 0; line < PANEL; line += 16) __builtin_prefetch(out_.row(row + r) + column + line, 1);
        }
    }

    template <Activation ACTIVATION>
    INLINE void finish(const TileSums (&sums)[2], int m, int64_t output, int64_t column, int64_t row, int rows) const {
        const auto bias = [&](int side, int i) {
            const float* values = op_.matrices[m + side].bias;
            return values ? load(values + output + i) : Floats{};
        };
        for (int i = 0; i < PANEL; i += LANES) {
            const int64_t count = op_.matrices[m].rows - output - i, place = column + output + i;
            if (count <= 0) break;
            const Floats first_bias = bias(0, i), second_bias = op_.gated ? bias(1, i) : Floats{};
            for (int r = 0; r < rows; r++) {
                Floats value = activate<ACTIVATION>(load(&sums[0][r][i]) + first_bias);
                if (op_.gated) value *= load(&sums[1][r][i]) + second_bias;
                value *= op_.scale;
                if (residual_.width) value += load_some(residual_.row(row + r) + place, count);
                store_some(out_.row(row + r) + place, value, count);
            }
        }
    }

    Run& run_;
    const Linear& op_;
    const Value x_, out_, residual_;
    const int inputs_;
    Method methods_[Linear::MOST_MATRICES];
    int64_t strides_[ENCODINGS] = {};
    uint8_t* encoded_[ENCODINGS];
};

}  // namespace

void gemm(Run& run, const Linear& op) {
    Gemm product(run, op);
    product.encode_inputs();
    with_activation(op.activation, [&]<Activation ACTIVATION>() { product.multiply<ACTIVATION>(); });
}

}  // namespace visum
