// The C ABI. src/visum/backends/cpu/abi.py mirrors it. No function throws or aborts: failures come back as a Status.
#pragma once
#include <cstddef>
#include <cstdint>

#ifdef _WIN32
#define VISUM_API extern "C" __declspec(dllexport)
#else
#define VISUM_API extern "C" __attribute__((visibility("default")))
#endif

namespace visum {

enum Status : int32_t { DONE, PAUSED, OUT_OF_MEMORY, BAD_INDEX, SYSTEM_ERROR };
enum Kind : int32_t { EMBED, NORM, LINEAR, ATTENTION, CACHED_ATTENTION, SHORT_CONV, GATHER, INTERPOLATE, RANK };
enum Activation : int32_t { IDENTITY, GELU, GELU_TANH, QUICK_GELU, SILU };
enum Ceiling : int32_t { FLOAT32_OPS, INT16_OPS, INT8_OPS, BYTES_READ };

// A matrix of 4-byte entries, row after row.
struct Value {
    void* data;
    int64_t rows, width;

    float* row(int64_t index) const { return static_cast<float*>(data) + index * width; }
    const int32_t* integers() const { return static_cast<const int32_t*>(data); }
};

struct Matrix {
    const uint8_t* data;  // packed for LINEAR; as the file stores it for EMBED
    const float* bias;    // padded to whole strips, or null
    int32_t type;         // its number in GGUF
    int32_t rows;
};

struct Normalisation {
    const float* weight;  // null: no normalisation
    const float* bias;    // null: RMSNorm
    float eps;
};

// The meaning of each op is that of its namesake in src/visum/ops/program.py.
struct Op {
    Kind kind;
    int32_t out, x;  // indexes into Call::values
    int32_t second;  // the residual, rotation, given rows or gather indexes; -1 for none
    float scale;
    int32_t matrix_count, activation, gated;
    Matrix matrices[3];
    Normalisation norm, key_norm;
    int32_t heads, kv_heads, head_size;
    int32_t part, parts;  // a cached op's layer, or a gathered source's place, and how many of them there are
    int32_t bicubic, antialias;
    int32_t table_rows, table_columns;
    const float* table;  // positions [rows, columns, width], or a convolution's kernel [rows = taps, width]
};

struct Span {
    uint8_t* cache;  // visum_cache_block_bytes for every 32 slots
    const float* conv_before;
    float* conv_after;
    int64_t length, rows, window;
};

struct Call {
    const Op* ops;
    const Value* values;
    const int32_t* views;
    const Span* spans;
    double* seconds;  // if not null, each op adds its time to its entry
    int32_t op_count, view_count, span_count, grid_rows, grid_columns;
};

// Where a paused run goes on. All zeros is the start.
struct Cursor {
    int32_t op, phase, task, tasks;
};

struct PackJob {
    const uint8_t* source;
    uint8_t* packed;  // visum_packed_bytes, aligned to 64
    int32_t type, rows, columns;
};

struct Engine;     // threads and a precision
struct Workspace;  // memory that a paused run keeps

VISUM_API const char* visum_instruction_sets();  // those that this CPU runs, slowest first, between spaces
VISUM_API Engine* visum_engine_open(int32_t threads, int32_t exact);
VISUM_API void visum_engine_close(Engine* engine);
VISUM_API Workspace* visum_workspace_open();
VISUM_API void visum_workspace_close(Workspace* workspace);

VISUM_API int64_t visum_packed_bytes(const Engine* engine, int32_t type, int32_t rows, int32_t columns);
VISUM_API Status visum_pack(Engine* engine, const PackJob* jobs, int32_t count);
VISUM_API int64_t visum_cache_block_bytes(const Engine* engine, int32_t layers, int32_t kv_heads, int32_t head_size);

// Runs from the cursor. After about `seconds` it returns PAUSED, with the cursor moved.
VISUM_API Status visum_run(Engine* engine, Workspace* workspace, const Call* call, Cursor* cursor, double seconds);

// Filters [height, width, 3] pixels along one axis, on the calling thread.
VISUM_API Status visum_resample(const uint8_t* pixels, int32_t height, int32_t width, int32_t axis,
                                const int32_t* starts, const int16_t* weights, int32_t outputs, int32_t taps,
                                int32_t shift, uint8_t* out);

// The best rate per second that the engine's threads reach, or 0 without the memory to measure it.
VISUM_API double visum_measure_ceiling(Engine* engine, Ceiling ceiling);

}  // namespace visum
