// Resizing position tables and 8-bit pixels.
#include <cmath>

#include "engine.h"
#include "simd.h"

namespace visum {
namespace {

double filter_weight(const Interpolate& op, double distance) {
    if (!op.bicubic) return std::max(0.0, 1 - distance);
    const double a = op.antialias ? -0.5 : -0.75;
    if (distance < 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
    return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

// The weight of every input in one output. With antialiasing torch cuts the filter off at the edges; without, it
// repeats the edge.
void axis_weights(const Interpolate& op, int inputs, int outputs, int64_t output, float* weights) {
    const double scale = double(inputs) / outputs, stretch = op.antialias ? std::max(scale, 1.0) : 1;
    const double centre = op.align_corners ? double(output) * (inputs - 1) / std::max(outputs - 1, 1)
                                           : (double(output) + 0.5) * scale - 0.5;
    const int margin = op.antialias ? 0 : 2;
    double total = 0;
    std::fill_n(weights, inputs, 0.0f);
    for (int source = -margin; source < inputs + margin; source++) {
        const double weight = filter_weight(op, std::abs(source - centre) / stretch);
        weights[std::clamp(source, 0, inputs - 1)] += float(weight);
        total += weight;
    }
    for (int source = 0; source < inputs; source++) weights[source] /= float(total);
}

constexpr int BUNDLE = 64;                   // bytes filtered together
constexpr int64_t SHARED_SCRATCH = 1 << 20;  // every thread would keep it, so very long lines stay with the caller

// Filters one bundle. Consecutive inputs are `stride` bytes apart.
INLINE void filter_bundle(const uint8_t* first, int64_t stride, const int16_t* weights, int taps, int shift,
                          uint8_t* out) {
    Ints sums[BUNDLE / LANES];
    UNROLL for (Ints& sum : sums) sum = splat(1 << (shift - 1));
    for (int tap = 0; tap < taps; tap++, first += stride) {
        UNROLL for (int v = 0; v < BUNDLE / LANES; v++) {
#ifdef WORD_PRODUCTS
            sums[v] = dot_words(sums[v], load_bytes(first + v * LANES), splat(int32_t(uint16_t(weights[tap]))));
#else
            sums[v] += load_bytes(first + v * LANES) * int32_t(weights[tap]);
#endif
        }
    }
    UNROLL for (int v = 0; v < BUNDLE / LANES; v++) {
        const Ints level = sums[v] >> shift, clipped = level < 0 ? 0 : level > 255 ? 255 : level;
        store_bytes(out + v * LANES, Ints(Bits(clipped) << 24) >> 24);
    }
}

}  // namespace

void interpolate(Run& run, const Interpolate& op) {
    const Value out = run.value(op.out);
    run.each_row(out.rows, out.width, 4 * (op.rows + op.columns), [&](int64_t cell, uint8_t* scratch) {
        float *down = reinterpret_cast<float*>(scratch), *across = down + op.rows, *to = out.row(cell);
        axis_weights(op, op.rows, run.call.grid_rows, cell / run.call.grid_columns, down);
        axis_weights(op, op.columns, run.call.grid_columns, cell % run.call.grid_columns, across);
        std::fill_n(to, out.width, 0.0f);
        for (int row = 0; row < op.rows; row++) {
            for (int column = 0; down[row] != 0 && column < op.columns; column++) {
                const float weight = down[row] * across[column];
                if (weight == 0) continue;
                const float* from = op.table + (int64_t(row) * op.columns + column) * out.width;
                for (int64_t i = 0; i < out.width; i++) to[i] += weight * from[i];
            }
        }
    });
}

Status visum_resample(Engine* engine, const uint8_t* pixels, int32_t height, int32_t width, int32_t axis,
                      const int32_t* starts, const int16_t* weights, int32_t outputs, int32_t taps, int32_t shift,
                      uint8_t* out) {
    constexpr int LINES = BUNDLE / 3;  // in a task
    const int64_t row_bytes = 3 * int64_t(width);
    const auto filter_rows = [&](int task, uint8_t*) {
        for (int64_t y = int64_t(task) * LINES; y < std::min<int64_t>(outputs, (task + 1) * int64_t(LINES)); y++) {
            for (int64_t x = 0; x < row_bytes; x += BUNDLE) {
                const int64_t at = std::min(x, row_bytes - BUNDLE);  // the last bundle overlaps the one before
                filter_bundle(pixels + starts[y] * row_bytes + at, row_bytes, weights + y * taps, taps, shift,
                              out + y * row_bytes + at);
            }
        }
    };
    // Otherwise a few lines are interleaved, so that a bundle holds the same pixel of each.
    const int64_t inputs = axis ? width : height, lines = axis ? height : width;
    const int64_t pixel_step = axis ? 3 : row_bytes, line_step = axis ? row_bytes : 3;
    const int64_t out_line_step = axis ? 3 * int64_t(outputs) : 3;
    const auto filter_lines = [&](int task, uint8_t* bundles) {
        const int64_t first = int64_t(task) * LINES, count = std::min<int64_t>(LINES, lines - first);
        for (int64_t i = 0; i < inputs; i++) {
            for (int64_t line = 0; line < count; line++) {
                std::memcpy(bundles + i * BUNDLE + 3 * line, pixels + (first + line) * line_step + i * pixel_step, 3);
            }
        }
        for (int64_t i = 0; i < outputs; i++) {
            uint8_t filtered[BUNDLE];
            filter_bundle(bundles + int64_t(starts[i]) * BUNDLE, BUNDLE, weights + i * taps, taps, shift, filtered);
            for (int64_t line = 0; line < count; line++) {
                std::memcpy(out + (first + line) * out_line_step + i * pixel_step, filtered + 3 * line, 3);
            }
        }
    };
    const auto run = [&](int64_t count, int64_t scratch_bytes, const auto& body) {
        const int tasks = int(divide_up(count, LINES));
        if (const std::unique_lock lock(engine->in_use, std::try_to_lock); lock && scratch_bytes <= SHARED_SCRATCH) {
            return engine->share_all(tasks, scratch_bytes, body), DONE;
        }
        Memory scratch;
        for (int task = 0; task < tasks; task++) body(task, scratch.reserve(scratch_bytes));
        return DONE;
    };
    return guarded([&] {
        return axis == 0 && row_bytes >= BUNDLE ? run(outputs, 0, filter_rows)
                                                : run(lines, inputs * BUNDLE, filter_lines);
    });
}

}  // namespace visum
