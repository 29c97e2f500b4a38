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

Pool::Pool(int threads) : queues_(size_t(threads)) {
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

bool Pool::Queue::has_work() const {
    const uint64_t seen = ticket.load();
    return uint32_t(seen) < seen >> 32;
}

// Empties the thread's own queue and then the others. Returns how many tasks it ran.
int Pool::work(int thread, Clock::time_point deadline) {
    int done = 0;
    for (size_t turn = 0; turn < queues_.size(); turn++) {
        Queue& queue = queues_[(size_t(thread) + turn) % queues_.size()];
        while (queue.has_work()) {
            if (done && deadline != Clock::time_point::max() && Clock::now() >= deadline) return done;
            const uint64_t ticket = queue.ticket.fetch_add(1);
            if (uint32_t(ticket) < ticket >> 32) task_(closure_, int(uint32_t(ticket)), thread), done++;
        }
    }
    return done;
}

void Pool::serve(int thread) {
    const Queue& own = queues_[size_t(thread)];
    while (!stopping_) {
        if (own.has_work()) finished_ += work(thread, Clock::time_point::max());
        const auto bedtime = Clock::now() + SPIN_TIME;
        for (int spins = 0; !own.has_work() && !stopping_;) {
            if (!relax(spins) || Clock::now() < bedtime) continue;
            std::unique_lock lock(mutex_);
            sleepers_++;
            if (!own.has_work() && !stopping_)
                wake_.wait(lock);  // if it wakes too late for one run, it spins for the next
            sleepers_--;
            break;
        }
    }
}

void Pool::deal(int count, Backlog& backlog) const {
    const int64_t takers = std::clamp(count, 1, threads());
    const auto bound = [&](int64_t thread) { return uint32_t(count * std::min(thread, takers) / takers); };
    backlog.resize(queues_.size());
    for (int thread = 0; thread < threads(); thread++) backlog[size_t(thread)] = {bound(thread), bound(thread + 1)};
}

int Pool::run(Task task, const void* closure, Backlog& backlog, Clock::time_point deadline) {
    int count = 0;
    for (const Range& range : backlog) count += int(range.end - range.next);
    if (count == 1 && backlog[0].next < backlog[0].end) return task(closure, int(backlog[0].next++), 0), 0;
    task_ = task;
    closure_ = closure;
    finished_.store(0, std::memory_order_relaxed);
    for (size_t thread = 0; thread < queues_.size(); thread++) {
        const Range& range = backlog[thread];
        if (range.next == range.end) continue;
        queues_[thread].ticket.store(uint64_t(range.end) << 32 | range.next, std::memory_order_release);
    }
    // An addition, so that a worker either sees its range or is counted here.
    if (sleepers_.fetch_add(0)) {
        std::lock_guard lock(mutex_);
        wake_.notify_all();
    }
    const int done = work(0, deadline);
    int left = 0;
    for (size_t thread = 0; thread < queues_.size(); thread++) {
        const uint64_t ticket = queues_[thread].has_work() ? queues_[thread].ticket.exchange(0) : 0;
        const uint32_t end = uint32_t(ticket >> 32), next = std::min(uint32_t(ticket), end);
        backlog[thread] = {next, end}, left += int(end - next);
    }
    for (int spins = 0; finished_ != count - left - done;) relax(spins);
    return left;
}

}  // namespace visum
