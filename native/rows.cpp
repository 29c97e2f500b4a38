// The ops that work row by row.
#include "rows.h"

#include "engine.h"
#include "formats.h"
#include "functions.h"

namespace visum {
namespace {

void check_indexes(const Value& indexes, int64_t lowest, int64_t end) {
    const auto outside = [&](int32_t index) { return index < lowest || index >= end; };
    if (std::any_of(indexes.integers(), indexes.integers() + indexes.rows * indexes.width, outside)) throw BadIndex{};
}

}  // namespace

void embed(Run& run, const Op& op) {
    const Value &ids = run.value(op.x), &given = run.value(op.second), &out = run.value(op.out);
    const Matrix& table = op.matrices[0];
    check_indexes(ids, -given.rows, table.rows);
    run.each_row(out.rows, out.width, 0, [&](int64_t row, uint8_t*) {
        const int64_t id = ids.integers()[row];
        float* to = out.row(row);
        if (id < 0) {
            std::copy_n(given.row(-1 - id), out.width, to);
        } else {
            with_format(table.type, [&]<class Format>(Format) {
                read_floats<Format>(table.data + id * (out.width / Format::BLOCK * Format::BLOCK_BYTES), out.width, to);
            });
        }
        for (int64_t i = 0; i < out.width; i++) to[i] *= op.scale;
    });
}

void norm(Run& run, const Op& op) {
    const Value &x = run.value(op.x), &out = run.value(op.out);
    run.each_row(x.rows, x.width, 0,
                 [&](int64_t row, uint8_t*) { normalise(x.row(row), x.width, op.norm, out.row(row)); });
}

void gather(Run& run, const Op& op) {
    const Value &x = run.value(op.x), &indexes = run.value(op.second), &out = run.value(op.out);
    check_indexes(indexes, 0, x.rows);
    run.each_row(indexes.rows * indexes.width, x.width, 0, [&](int64_t entry, uint8_t*) {
        std::copy_n(x.row(indexes.integers()[entry]), x.width, out.row(0) + (entry * op.parts + op.part) * x.width);
    });
}

void short_conv(Run& run, const Op& op) {
    const Value &x = run.value(op.x), &out = run.value(op.out);
    const int64_t width = out.width, remembered = op.table_rows - 1, state = op.part * remembered * width;
    run.each_row(out.rows, width, 0, [&](int64_t row, uint8_t*) {
        const Span* span = run.call.spans;
        int64_t own = row;
        for (; own >= span->rows; span++) own -= span->rows;
        for (int64_t i = 0; i < width; i += LANES) {
            const int64_t count = width - i;
            Floats sum{};
            for (int64_t tap = 0; tap <= remembered; tap++) {
                const int64_t back = remembered - tap;
                const Floats signal = back > own ? load_some(span->conv_before + state + (own + tap) * width + i, count)
                                                 : load_some(x.row(row - back) + i, count) *
                                                       load_some(x.row(row - back) + 2 * width + i, count);
                sum = fma(load_some(op.table + tap * width + i, count), signal, sum);
                if (own == span->rows - 1 && tap)
                    store_some(span->conv_after + state + (tap - 1) * width + i, signal, count);
            }
            store_some(out.row(row) + i, load_some(x.row(row) + width + i, count) * sum, count);
        }
    });
}

void rank(Run& run, const Op& op) {
    const Value &logits = run.value(op.x), &out = run.value(op.out);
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
