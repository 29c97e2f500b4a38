// Replays a recorded forward pass.
#include "engine.h"

namespace visum {
namespace {

constexpr int64_t KEPT_WORKSPACE = 64 << 20;  // more than this, as a huge picture needs, goes back after the run

constexpr void (*KERNELS[])(Run&, const Op&) = {embed,      norm,   linear,      attention, cached_attention,
                                                short_conv, gather, interpolate, rank};

Status replay(Engine& engine, Workspace& workspace, const Call& call, Cursor& cursor, double seconds) {
    auto now = Clock::now();
    const auto deadline = now + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
    while (cursor.op < call.op_count) {
        const Op& op = call.ops[cursor.op];
        Run run(engine, workspace, call, cursor, deadline);
        if (run.value(op.out).rows) KERNELS[op.kind](run, op);
        const auto before = now;
        now = Clock::now();
        if (call.seconds) call.seconds[cursor.op] += std::chrono::duration<double>(now - before).count();
        if (run.paused()) return PAUSED;
        cursor = {cursor.op + 1, 0, 0, 0};
        if (now > deadline && cursor.op < call.op_count) return PAUSED;
    }
    if (workspace.size > KEPT_WORKSPACE) workspace.release();
    return DONE;
}

}  // namespace

Engine* visum_engine_open(int32_t threads, int32_t exact) {
    Engine* engine = nullptr;
    guarded([&] { return engine = new Engine(threads, exact), DONE; });
    return engine;
}

void visum_engine_close(Engine* engine) { delete engine; }
Workspace* visum_workspace_open() { return new (std::nothrow) Workspace; }
void visum_workspace_close(Workspace* workspace) { delete workspace; }

Status visum_run(Engine* engine, Workspace* workspace, const Call* call, Cursor* cursor, double seconds) {
    return guarded([&] {
        std::lock_guard lock(engine->in_use);
        return replay(*engine, *workspace, *call, *cursor, seconds);
    });
}

}  // namespace visum
