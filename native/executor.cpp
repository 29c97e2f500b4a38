// Replays a recorded forward pass.
#include "engine.h"

namespace visum {
namespace {

constexpr int64_t KEPT_WORKSPACE = 64 << 20;  // more than this, as a huge picture needs, goes back after the run

void dispatch(Run& run, const Op& op) {
    switch (op.kind) {
        case Op::EMBED: return embed(run, static_cast<const Embed&>(op));
        case Op::ELEMENTWISE: return elementwise(run, static_cast<const Elementwise&>(op));
        case Op::NORM: return norm(run, static_cast<const Norm&>(op));
        case Op::LINEAR: return gemm(run, static_cast<const Linear&>(op));
        case Op::HEAD_LINEAR: return head_linear(run, static_cast<const HeadLinear&>(op));
        case Op::ROUTE: return route(run, static_cast<const Route&>(op));
        case Op::EXPERTS: return experts(run, static_cast<const Experts&>(op));
        case Op::ATTENTION: return segment_attention(run, static_cast<const Attention&>(op));
        case Op::CACHED_ATTENTION: return paged_attention(run, static_cast<const CachedAttention&>(op));
        case Op::CAUSAL_CONV: return causal_conv(run, static_cast<const CausalConv&>(op));
        case Op::DELTA_NET: return delta_net(run, static_cast<const DeltaNet&>(op));
        case Op::GATHER: return gather(run, static_cast<const Gather&>(op));
        case Op::INTERPOLATE: return interpolate(run, static_cast<const Interpolate&>(op));
        case Op::ARGMAX: return argmax(run, static_cast<const Argmax&>(op));
    }
    throw Unsupported{};
}

Status replay(Engine& engine, Workspace& workspace, const Call& call, Cursor& cursor, double seconds) {
    auto now = Clock::now();
    const auto deadline = now + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
    while (cursor.op < call.op_count) {
        const Op& op = *call.ops[cursor.op];
        Run run(engine, workspace, call, cursor, deadline);
        if (run.value(op.out).rows) dispatch(run, op);
        const auto before = now;
        now = Clock::now();
        if (call.seconds) call.seconds[cursor.op] += std::chrono::duration<double>(now - before).count();
        if (run.paused()) return PAUSED;
        cursor = {cursor.op + 1, 0, 0, 0};
        if (now > deadline && cursor.op < call.op_count) return PAUSED;
    }
    if (workspace.shared.size > KEPT_WORKSPACE) workspace.shared.release();
    return DONE;
}

}  // namespace

int32_t visum_abi_version() { return ABI_VERSION; }

Engine* visum_engine_open(int32_t threads, int32_t exact, int32_t byte_cache) {
    Engine* engine = nullptr;
    guarded([&] { return engine = new Engine(threads, exact, byte_cache), DONE; });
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
