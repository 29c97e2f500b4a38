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

constexpr int32_t ABI_VERSION = 5;  // raised with every change to this file or to a packed layout

enum Status : int32_t { DONE, PAUSED, OUT_OF_MEMORY, BAD_INDEX, UNSUPPORTED, SYSTEM_ERROR };
enum Activation : int32_t { IDENTITY, GELU, GELU_TANH, QUICK_GELU, SIGMOID, SILU, TANH };
enum Ceiling : int32_t { FLOAT32_OPS, INT16_OPS, INT8_OPS, BYTES_READ };

// A matrix of 4-byte entries. A stride of 0 repeats one row.
struct Value {
    void* data;
    int64_t rows, width, stride;

    float* row(int64_t index) const { return static_cast<float*>(data) + index * stride; }
    const int32_t* integers(int64_t index = 0) const { return static_cast<const int32_t*>(data) + index * stride; }
};

// Some columns of one of Call::values. A width of 0 means that there is no operand.
struct Operand {
    int32_t value, column, width;

    explicit operator bool() const { return width; }
};

struct Matrix {
    const uint8_t* data;  // packed in panels for a GEMM; as the file stores it for an embedding table
    const float* bias;    // padded to whole panels, or null
    int32_t type;         // its number in GGUF
    int32_t rows;         // of each matrix, if it is a stack of them: they are packed one after another
};

struct Normalisation {
    const float *weight, *bias;  // either may be null
    int32_t size;                // 0: no normalisation
    int32_t centred;
    float eps;
};

// Rotary positions. A row of `rotation` is n cosines and n sines.
struct Rope {
    Operand rotation;
    int32_t adjacent;
};

// Each op starts with this. Its meaning is that of its namesake in src/visum/ops/program.py.
struct Op {
    enum Kind : int32_t {
        EMBED,
        ELEMENTWISE,
        NORM,
        LINEAR,
        HEAD_LINEAR,
        ROUTE,
        EXPERTS,
        ATTENTION,
        CACHED_ATTENTION,
        CAUSAL_CONV,
        DELTA_NET,
        GATHER,
        INTERPOLATE,
        ARGMAX,
    } kind;
    Operand out;
};

struct Embed : Op {
    Operand ids, given;
    Matrix table;  // with null data, text rows are zeros
    float scale, given_scale;
};

// Add, Multiply, Scale, Clamp and Activate. Each part of a Concat is a Scale by 1.
struct Elementwise : Op {
    enum Function : int32_t { ADD, MULTIPLY, SCALE, CLAMP, ACTIVATE } function;
    Operand x, y;
    float factor, lowest, highest;
    Activation activation;
};

struct Norm : Op {
    Operand x, residual;
    Normalisation norm;
};

struct Linear : Op {
    static constexpr int MOST_MATRICES = 4;
    Operand x, residual;
    Normalisation norm;
    Matrix matrices[MOST_MATRICES];
    int32_t matrix_count, gated;
    Activation activation;
    float scale;
};

struct HeadLinear : Op {
    Operand x;
    Matrix matrix;
    int32_t heads;
};

struct Route : Op {
    Operand x;
    const float *weight, *choice_bias, *expert_scales;  // the last two may be null
    int32_t experts, sigmoid;
};

struct Experts : Op {
    Operand x, routes;
    Matrix gate, up, down;
    int32_t experts;
    Activation activation;
};

struct Attention : Op {
    Operand queries, keys, values, segments;
    Rope rope;
    int32_t heads;
    float scale;
};

struct CachedAttention : Op {
    Operand queries, keys, values, visible;
    Rope rope;
    Normalisation query_norm, key_norm;
    int64_t page_offset;  // where the slot starts in each page of its group
    int32_t group, kv_heads, key_size, value_size;
    float scale;
};

struct CausalConv : Op {
    Operand x, input_gate, output_gate;
    const float* kernel;   // [taps, width]
    int64_t state_offset;  // where the slot starts in the recurrent state, in floats
    int32_t taps;
    Activation activation;
};

struct DeltaNet : Op {
    Operand queries, keys, values, betas, steps;
    const float *decay_rate, *step_bias;
    int64_t state_offset;  // as in CausalConv
    int32_t key_size, value_size;
};

struct Gather : Op {
    Operand x, indexes;
    int32_t mean;
};

struct Interpolate : Op {
    const float* table;  // [rows, columns, width]
    int32_t rows, columns, bicubic, antialias, align_corners;
};

struct Argmax : Op {
    Operand logits;
};

// One sequence's rows in a step, and its state.
struct Span {
    uint8_t* const*
        page_tables;  // [groups, page_count]. A page holds 32 positions, and is null once a window passed it
    const float* recurrent_before;
    float* recurrent_after;
    int64_t page_count, length, rows;
};

// One of an op's sets of parallel tasks, each of which ends in a barrier.
struct Phase {
    static constexpr int MOST = 4;
    double seconds;
    int64_t tasks;
};

struct Call {
    const Op* const* ops;
    const Value* values;
    const Span* spans;
    double* seconds;  // if not null, each op adds its time to its entry
    Phase* phases;    // if not null, [ops, Phase::MOST]; likewise
    int32_t op_count, span_count, grid_rows, grid_columns;
    int32_t planned_threads;  // if not 0, the tasks are those that so many threads would get
};

// Where a paused run goes on. All zeros is the start.
struct Cursor {
    int32_t op, phase, task, tasks;  // `task` of them are done
};

struct PackJob {
    const uint8_t* source;
    uint8_t* packed;  // visum_packed_bytes, aligned to 64
    int32_t type, rows, columns;
};

// A search for the blocks that lie nearest to some values: value = scale * sub_scale * level - minimum * sub_minimum.
struct QuantiseJob {
    const float* values;   // [blocks, block], all finite
    const float* reaches;  // [tries, 2]: the levels on which to try a sub-block's least and greatest values. Without
                           // a minimum, only the second counts, and is for the value of greatest magnitude
    const int8_t* table;   // 16 rising levels, or null for the whole numbers from `lowest` to `highest`
    uint8_t* levels;       // out: [blocks, block], numbered from the lowest
    float* factors;        // out: [blocks, 2], the scale and the minimum, each exact as a half
    int8_t* sub_factors;   // out: [blocks, 2, block / sub_block]
    int32_t blocks, block, sub_block, tries, lowest, highest, lowest_sub, highest_sub, has_minimum;
    float emphasis;  // a squared error counts 1 + emphasis * value^2 / (the sub-block's mean square) times
};

struct BadIndex {};     // thrown inside the library, never from a task
struct Unsupported {};  // likewise

struct Engine;     // threads and a precision
struct Workspace;  // memory that a paused run keeps

VISUM_API int32_t visum_abi_version();
VISUM_API int32_t visum_has_weight_type(int32_t type);
VISUM_API const char* visum_instruction_sets();  // those that this CPU runs, slowest first, between spaces
// With `byte_cache`, and not `exact`, the KV cache holds 8-bit integers.
VISUM_API Engine* visum_engine_open(int32_t threads, int32_t exact, int32_t byte_cache);
VISUM_API void visum_engine_close(Engine* engine);
VISUM_API Workspace* visum_workspace_open();
VISUM_API void visum_workspace_close(Workspace* workspace);

// -1 for a type that the library lacks.
VISUM_API int64_t visum_packed_bytes(const Engine* engine, int32_t type, int32_t rows, int32_t columns);
VISUM_API Status visum_pack(Engine* engine, const PackJob* jobs, int32_t count);
VISUM_API Status visum_quantise(Engine* engine, const QuantiseJob* job);
// What one KV slot takes of each page.
VISUM_API int64_t visum_kv_slot_bytes(const Engine* engine, int32_t heads, int32_t key_size, int32_t value_size);

// Runs from the cursor. After about `seconds` it returns PAUSED, with the cursor moved.
VISUM_API Status visum_run(Engine* engine, Workspace* workspace, const Call* call, Cursor* cursor, double seconds);

// Filters [height, width, 3] pixels along one axis: on the engine's threads if they are free, else on the caller's.
VISUM_API Status visum_resample(Engine* engine, const uint8_t* pixels, int32_t height, int32_t width, int32_t axis,
                                const int32_t* starts, const int16_t* weights, int32_t outputs, int32_t taps,
                                int32_t shift, uint8_t* out);

// The best rate per second that the engine's threads reach, or 0 without the memory to measure it.
VISUM_API double visum_measure_ceiling(Engine* engine, Ceiling ceiling);

}  // namespace visum
