// The ops that work row by row.
#include "rows.h"

#include <functional>

#include "engine.h"
#include "formats.h"
#include "functions.h"

namespace visum {
namespace {

void check_indexes(const Value& indexes, int64_t lowest, int64_t end) {
    const auto outside = [&](int32_t index) { return index < lowest || index >= end; };
    for (int64_t row = 0; row < indexes.rows; row++) {
        if (std::any_of(indexes.integers(row), indexes.integers(row) + indexes.width, outside)) throw BadIndex{};
    }
}

// out = function(x, y), a vector at a time. Without a `y`, that argument is zeros.
template <class Function>
void map_rows(Run& run, const Elementwise& op, const Function& function) {
    const Value x = run.value(op.x), y = run.value(op.y), out = run.value(op.out);
    run.each_row(out.rows, out.width, 0, [&](int64_t row, uint8_t*) {
        const Floats column = y.width == 1 ? splat(*y.row(row)) : Floats{};
        for (int64_t i = 0; i < out.width; i += LANES) {
            const int64_t count = out.width - i;
            const Floats second = y.width > 1 ? load_some(y.row(row) + i, count) : column;
            store_some(out.row(row) + i, function(load_some(x.row(row) + i, count), second), count);
        }
    });
}

}  // namespace

void embed(Run& run, const Embed& op) {
    const Value ids = run.value(op.ids), given = run.value(op.given), out = run.value(op.out);
    const Matrix& table = op.table;
    check_indexes(ids, -given.rows, table.data ? table.rows : INT32_MAX);
    with_format(table.type, [&]<class Format>(Format) {
        run.each_row(out.rows, out.width, 0, [&](int64_t row, uint8_t*) {
            const int64_t id = *ids.integers(row), row_bytes = out.width / Format::BLOCK * Format::BLOCK_BYTES;
            float* to = out.row(row);
            if (id < 0) std::copy_n(given.row(-1 - id), out.width, to);
            else if (table.data) read_floats<Format>(table.data + id * row_bytes, out.width, to);
            else std::fill_n(to, out.width, 0.0f);
            const float scale = id < 0 ? op.given_scale : op.scale;
            for (int64_t i = 0; i < out.width; i++) to[i] *= scale;
        });
    });
}

void elementwise(Run& run, const Elementwise& op) {
    switch (op.function) {
        case Elementwise::ADD: return map_rows(run, op, [](Floats x, Floats y) { return x + y; });
        case Elementwise::MULTIPLY: return map_rows(run, op, [](Floats x, Floats y) { return x * y; });
        case Elementwise::SCALE: return map_rows(run, op, [&](Floats x, Floats) { return x * op.factor; });
        case Elementwise::CLAMP:
            return map_rows(run, op, [lowest = splat(op.lowest), highest = splat(op.highest)](Floats x, Floats) {
                return x < lowest ? lowest : x > highest ? highest : x;
            });
        case Elementwise::ACTIVATE:
            return with_activation(op.activation, [&]<Activation ACTIVATION>() {
                map_rows(run, op, [](Floats x, Floats) { return activate<ACTIVATION>(x); });
            });
    }
    throw Unsupported{};
}

void norm(Run& run, const Norm& op) {
    const Value x = run.value(op.x), residual = run.value(op.residual), out = run.value(op.out);
    run.each_row(x.rows, x.width, 0, [&](int64_t row, uint8_t*) {
        float* to = out.row(row);
        for (int64_t i = 0; i < x.width; i += op.norm.size) normalise(x.row(row) + i, op.norm, to + i);
        for (int64_t i = 0; i < residual.width; i++) to[i] += residual.row(row)[i];
    });
}

void gather(Run& run, const Gather& op) {
    const Value x = run.value(op.x), indexes = run.value(op.indexes), out = run.value(op.out);
    check_indexes(indexes, 0, x.rows);
    run.each_row(out.rows, indexes.width * x.width, 0, [&](int64_t row, uint8_t*) {
        float* to = out.row(row);
        for (int64_t entry = 0; entry < indexes.width; entry++) {
            const float* from = x.row(indexes.integers(row)[entry]);
            if (op.mean && entry) std::transform(from, from + x.width, to, to, std::plus{});
            else std::copy_n(from, x.width, to + entry * x.width);
        }
        for (int64_t i = 0; op.mean && i < x.width; i++) to[i] /= float(indexes.width);
    });
}

void argmax(Run& run, const Argmax& op) {
    const Value logits = run.value(op.logits), out = run.value(op.out);
    run.each_row(logits.rows, logits.width, 0, [&](int64_t row, uint8_t*) {
        const auto at = [&](int64_t i) { return load_some(logits.row(row) + i, logits.width - i, -INFINITY); };
        Floats top = at(0), total{};
        for (int64_t i = 0; i < logits.width; i += LANES) top = max(top, at(i));
        const float peak = max_of(top);
        Floats first = splat(-float(logits.width));  // negated, so that the largest is the first
        for (int64_t i = 0; i < logits.width; i += LANES) {
            total += exp2((at(i) - peak) * LOG2_E);
            first = max(first, at(i) == peak ? -to_floats(lane_numbers() + int32_t(i)) : first);
        }
        out.row(row)[0] = -max_of(first);
        out.row(row)[1] = peak + std::log(sum_of(total));
    });
}

}  // namespace visum
