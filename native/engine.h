// What a kernel works with: values, threads and scratch memory.
#pragma once
#include <memory>
#include <new>

#include "api.h"
#include "pool.h"

namespace visum {

// Aligned memory that only grows. Growing loses the contents.
struct Memory {
    uint8_t* reserve(int64_t bytes) {
        if (bytes > size) {
            release();
            memory.reset(new uint8_t[size_t(bytes) + 64]);
            size = bytes;
        }
        return data();
    }

    void release() { memory.reset(), size = 0; }
    uint8_t* data() const { return memory.get() + (-reinterpret_cast<uintptr_t>(memory.get()) & 63); }

    std::unique_ptr<uint8_t[]> memory;
    int64_t size = 0;
};

struct Workspace {
    Memory shared;
    Pool::Backlog backlog;
};

struct Engine {
    Engine(int threads, bool exact, bool byte_cache)
        : exact(exact), byte_cache(byte_cache), pool(threads), scratch(size_t(threads)) {}

    // Runs body(task, scratch) on the pool, where each thread has `scratch_bytes` to itself. See Pool::run.
    template <class Body>
    int share(Pool::Backlog& backlog, int64_t scratch_bytes, Clock::time_point deadline, const Body& body) {
        for (Memory& own : scratch) own.reserve(scratch_bytes);
        const auto with_scratch = [&](int task, int thread) { body(task, scratch[size_t(thread)].data()); };
        const auto trampoline = [](const void* closure, int task, int thread) {
            (*static_cast<decltype(&with_scratch)>(closure))(task, thread);
        };
        return pool.run(trampoline, &with_scratch, backlog, deadline);
    }

    // The same for some new tasks, to their end.
    template <class Body>
    void share_all(int count, int64_t scratch_bytes, const Body& body) {
        Pool::Backlog backlog;
        pool.deal(count, backlog);
        share(backlog, scratch_bytes, Clock::time_point::max(), body);
    }

    const bool exact, byte_cache;
    Pool pool;
    std::vector<Memory> scratch;
    std::mutex in_use;
};

// One visit to one op. A kernel is a series of phases, each a `parallel` call. A paused op is simply visited again,
// and the tasks that are done are skipped, so a kernel must change nothing outside its tasks.
class Run {
  public:
    Run(Engine& engine, Workspace& workspace, const Call& call, Cursor& cursor, Clock::time_point deadline)
        : call(call),
          exact(engine.exact),
          byte_cache(engine.byte_cache),
          engine_(engine),
          workspace_(workspace),
          cursor_(cursor),
          deadline_(deadline) {}

    Value value(const Operand& operand) const {
        if (!operand) return {};
        const Value& whole = call.values[operand.value];
        return {whole.row(0) + operand.column, whole.rows, operand.width, whole.stride};
    }
    // How many to cut the work for.
    int threads() const { return call.planned_threads ? call.planned_threads : engine_.pool.threads(); }
    bool paused() const { return paused_; }

    // Memory that the op's phases share. Ask once, before the first phase.
    uint8_t* shared(int64_t bytes) { return workspace_.shared.reserve(bytes); }

    template <class Body>
    void parallel(int64_t tasks, int64_t scratch_bytes, const Body& body) {
        if (paused_ || phase_++ < cursor_.phase) return;
        if (!cursor_.tasks) engine_.pool.deal(int(tasks), workspace_.backlog);
        const auto started = call.phases ? Clock::now() : Clock::time_point{};
        const int left = engine_.share(workspace_.backlog, scratch_bytes, deadline_, body);
        if (call.phases && phase_ <= Phase::MOST) {
            Phase& own = call.phases[cursor_.op * Phase::MOST + phase_ - 1];
            own = {own.seconds + std::chrono::duration<double>(Clock::now() - started).count(), tasks};
        }
        paused_ = left;
        cursor_ =
            left ? Cursor{cursor_.op, cursor_.phase, int(tasks) - left, int(tasks)} : Cursor{cursor_.op, phase_, 0, 0};
    }

    // A phase with body(row, scratch) for each row, in tasks big enough to be worth handing over.
    template <class Body>
    void each_row(int64_t rows, int64_t width, int64_t scratch_bytes, const Body& body) {
        const int64_t per_task = 1 + 16384 / width;
        parallel((rows + per_task - 1) / per_task, scratch_bytes, [&](int task, uint8_t* scratch) {
            for (int64_t row = task * per_task; row < rows && row < (task + 1) * per_task; row++) body(row, scratch);
        });
    }

    const Call& call;
    const bool exact, byte_cache;

  private:
    Engine& engine_;
    Workspace& workspace_;
    Cursor& cursor_;
    const Clock::time_point deadline_;
    int phase_ = 0;
    bool paused_ = false;
};

// Runs the body of an entry point, and turns what it throws into a status.
template <class Body>
Status guarded(const Body& body) {
    try {
        return body();
    } catch (const std::bad_alloc&) {
        return OUT_OF_MEMORY;
    } catch (const BadIndex&) {
        return BAD_INDEX;
    } catch (const Unsupported&) {
        return UNSUPPORTED;
    } catch (...) {
        return SYSTEM_ERROR;
    }
}

void embed(Run& run, const Embed& op);
void elementwise(Run& run, const Elementwise& op);
void norm(Run& run, const Norm& op);
void gemm(Run& run, const Linear& op);
void head_linear(Run& run, const HeadLinear& op);
void route(Run& run, const Route& op);
void experts(Run& run, const Experts& op);
void segment_attention(Run& run, const Attention& op);
void paged_attention(Run& run, const CachedAttention& op);
void causal_conv(Run& run, const CausalConv& op);
void delta_net(Run& run, const DeltaNet& op);
void gather(Run& run, const Gather& op);
void interpolate(Run& run, const Interpolate& op);
void argmax(Run& run, const Argmax& op);

}  // namespace visum
