#include "pool.h"

#include <algorithm>

namespace visum {
namespace {

// Long enough to bridge the Python between two decoder steps; after that an idle worker sleeps.
constexpr auto SPIN_TIME = std::chrono::milliseconds(1);
constexpr int SPINS_PER_YIELD = 256;

// Returns true when it has just offered the core to other threads.
bool relax(int& spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    if (++spins % SPINS_PER_YIELD) return false;
    spins = 0;
    std::this_thread::yield();
    return true;
}

}  // namespace

Pool::Pool(int threads) {
    try {
        for (int thread = 1; thread < threads; thread++) workers_.emplace_back(&Pool::serve, this, thread);
    } catch (...) {
        stop();
        throw;
    }
}

void Pool::stop() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    wake_.notify_all();
    for (std::thread& worker : workers_) worker.join();
}

bool Pool::has_work() const {
    const uint64_t ticket = ticket_.load();
    return uint32_t(ticket) < ticket >> 32;
}

bool Pool::run_one(int thread) {
    const uint64_t ticket = ticket_.fetch_add(1);
    if (uint32_t(ticket) >= ticket >> 32) return false;
    task_(closure_, int(uint32_t(ticket)), thread);
    finished_.fetch_add(1);
    return true;
}

void Pool::serve(int thread) {
    while (!stopping_) {
        while (has_work() && run_one(thread)) {
        }
        const auto bedtime = Clock::now() + SPIN_TIME;
        for (int spins = 0; !has_work() && !stopping_;) {
            if (!relax(spins) || Clock::now() < bedtime) continue;
            std::unique_lock lock(mutex_);
            sleepers_++;
            wake_.wait(lock, [this] { return has_work() || stopping_; });
            sleepers_--;
            break;
        }
    }
}

int Pool::run(Task task, const void* closure, int first, int count, Clock::time_point deadline) {
    if (count - first == 1) task(closure, first, 0);
    if (count - first <= 1) return count;
    task_ = task;
    closure_ = closure;
    finished_.store(first, std::memory_order_relaxed);
    ticket_ = uint64_t(count) << 32 | uint32_t(first);
    if (sleepers_) {
        std::lock_guard lock(mutex_);
        wake_.notify_all();
    }
    int claimed = count;
    while (run_one(0) && has_work()) {
        if (Clock::now() < deadline) continue;
        claimed = int(std::min(uint32_t(ticket_.exchange(0)), uint32_t(count)));
        break;
    }
    for (int spins = 0; finished_ != claimed;) relax(spins);
    return claimed;
}

}  // namespace visum
