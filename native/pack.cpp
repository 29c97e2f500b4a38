// Rearranges weights, once, into the panels that formats.h describes.
#include "engine.h"
#include "formats.h"
#include "rows.h"

namespace visum {
namespace {

// Each function packs one output's row into its lane of every line. A null row is padding.

template <class Format>
void pack_stored(const uint8_t* row, int inputs, int output, uint8_t* panel) {
    constexpr int SIZE = Format::BLOCK_BYTES;
    for (int i = 0; i < round_up(inputs, GROUP); i++) {
        uint8_t* to = panel + (int64_t(i) * PANEL + output) * SIZE;
        row&& i < inputs ? std::memcpy(to, row + int64_t(i) * SIZE, SIZE) : std::memset(to, 0, SIZE);
    }
}

template <class Format>
void pack_words(const uint8_t* row, int inputs, int output, uint8_t* panel) {
    uint8_t* lane = panel + 4 * output;
    for (int first = 0; first < inputs; first += WordChunks::CHUNK) {
        const int count = std::min(WordChunks::CHUNK, inputs - first), padded = int(round_up(count, GROUP));
        alignas(64) float values[WordChunks::CHUNK];
        alignas(64) uint8_t words[2 * WordChunks::CHUNK];
        std::fill(values + (row ? count : 0), values + padded, 0.0f);
        if (row) read_floats<Format>(row + int64_t(first) * Format::BLOCK_BYTES, count, values);
        store(lane, quantise_words(values, padded, WordChunks::WEIGHT_LEVELS, words));
        lane += LINE;
        for (int pair = 0; pair < padded / 2; pair++, lane += LINE) std::memcpy(lane, words + 4 * pair, 4);
    }
}

template <int WIDTH, int PLACE>
INLINE void pack_plane(const uint8_t* levels, uint8_t* lane) {
    UNROLL for (int line = 0; line < WIDTH; line++) {
        uint32_t fields = 0;
        UNROLL for (int part = 0; part < 8 / WIDTH; part++) {
            const uint32_t step = load<uint32_t>(levels + 4 * (line * 8 / WIDTH + part));
            fields |= (step >> PLACE & ((1u << WIDTH) - 1) * 0x01010101u) << part * WIDTH;
        }
        store(lane + line * LINE, fields);
    }
}

template <class Format>
void pack_levels(const uint8_t* row, int inputs, int output, uint8_t* panel) {
    Block block{};
    for (int index = 0; index < inputs / Format::BLOCK; index++, panel += Format::PACKED_BYTES) {
        if (row) Format::read(row + int64_t(index) * Format::BLOCK_BYTES, block);
        store(panel + 2 * output, block.scale);
        if constexpr (Format::HAS_MINIMUM) store(panel + 2 * (PANEL + output), block.minimum);
        UNROLL for (int sub = 0; sub < Format::SUB_SCALES_BYTES / PANEL; sub++) {
            uint8_t* own = panel + Format::SUB_SCALES_AT + sub * PANEL + output;
            store(own, block.sub_scales[sub]);
            if constexpr (Format::NIBBLE_SCALES) *own = uint8_t(*own | block.sub_minimums[sub] << 4);
            else if constexpr (Format::HAS_MINIMUM) store(own + Format::SUB_SCALES_BYTES, block.sub_minimums[sub]);
        }
        for (int group = 0; group < Format::BLOCK / GROUP; group++) {
            uint8_t* lane = panel + Format::HEADER + group * Format::BITS * LINE + 4 * output;
            pack_plane<Format::LOW_BITS, 0>(block.levels + group * GROUP, lane);
            if constexpr (Format::HIGH_BITS > 0) {
                pack_plane<Format::HIGH_BITS, Format::LOW_BITS>(block.levels + group * GROUP,
                                                                lane + Format::LOW_BITS * LINE);
            }
        }
    }
}

// Goes through the panel 256 inputs at a time, so that the lines being filled stay in the first-level cache.
template <class Format>
void pack_panel(const PackJob& job, int panel, bool exact) {
    constexpr int SECTION = WordChunks::CHUNK;
    const int64_t row_bytes = int64_t(job.columns) / Format::BLOCK * Format::BLOCK_BYTES;
    constexpr int SECTION_BYTES = SECTION / Format::BLOCK * Format::BLOCK_BYTES;
    for (int first = 0; first < job.columns; first += SECTION) {
        uint8_t* to = job.packed + panel * panel_bytes<Format>(job.columns, exact) + panel_bytes<Format>(first, exact);
        const int inputs = std::min(SECTION, job.columns - first);
        for (int output = 0; output < PANEL; output++) {
            const int64_t index = int64_t(panel) * PANEL + output;
            const uint8_t* row = nullptr;
            if (index < job.rows) {
                row = job.source + index * row_bytes + first / SECTION * SECTION_BYTES;
                const int64_t ahead =
                    first + SECTION < job.columns ? SECTION_BYTES : PANEL * row_bytes - first / SECTION * SECTION_BYTES;
                for (int line = 0; line < SECTION_BYTES; line += 64) __builtin_prefetch(row + ahead + line, 0, 2);
            }
            if constexpr (!IS_FLOAT<Format>) {
                pack_levels<Format>(row, inputs, output, to);
            } else {
                (uses_words(exact) ? pack_words<Format> : pack_stored<Format>)(row, inputs, output, to);
            }
        }
    }
}

}  // namespace

int32_t visum_has_weight_type(int32_t type) {
    return guarded([&] { return with_format(type, [](auto) { return DONE; }); }) == DONE;
}

int64_t visum_packed_bytes(const Engine* engine, int32_t type, int32_t rows, int32_t columns) {
    if (!visum_has_weight_type(type)) return -1;
    return divide_up(rows, PANEL) *
           with_format(type, [&]<class Format>(Format) { return panel_bytes<Format>(columns, engine->exact); });
}

Status visum_pack(Engine* engine, const PackJob* jobs, int32_t count) {
    return guarded([&] {
        // Tasks are large, because two threads that fault on the same huge page both clear one.
        int64_t total = 0;
        for (const PackJob* job = jobs; job < jobs + count; job++) {
            if (!visum_has_weight_type(job->type)) return UNSUPPORTED;
            total += visum_packed_bytes(engine, job->type, job->rows, job->columns);
        }
        const int64_t task_bytes = 1 + total / (8 * engine->pool.threads());
        struct Task {
            const PackJob* job;
            int first, end;
        };
        std::vector<Task> tasks;
        for (const PackJob* job = jobs; job < jobs + count; job++) {
            const int panels = int(divide_up(job->rows, PANEL));
            const int per_task = int(divide_up(task_bytes, visum_packed_bytes(engine, job->type, PANEL, job->columns)));
            for (int first = 0; first < panels; first += per_task) {
                tasks.push_back({job, first, std::min(first + per_task, panels)});
            }
        }
        std::lock_guard lock(engine->in_use);
        engine->share_all(int(tasks.size()), 0, [&](int index, uint8_t*) {
            const Task& task = tasks[size_t(index)];
            with_format(task.job->type, [&]<class Format>(Format) {
                for (int panel = task.first; panel < task.end; panel++)
                    pack_panel<Format>(*task.job, panel, engine->exact);
            });
        });
        return DONE;
    });
}

}  // namespace visum
