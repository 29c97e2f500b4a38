// Persistent threads that share numbered tasks with the caller.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace visum {

using Clock = std::chrono::steady_clock;

// Each thread has a range of the tasks, so that it reads one stream of weights and claims on a cache line of its own.
// When that is empty it steals from the others. The caller waits for tasks, never for threads, so a worker that is
// asleep or slow holds nobody up; one that is descheduled in the middle of a task does.
class Pool {
  public:
    using Task = void (*)(const void* closure, int task, int thread);
    struct Range {
        uint32_t next, end;
    };
    using Backlog = std::vector<Range>;  // one for each thread

    explicit Pool(int threads);
    ~Pool() { stop(); }

    int threads() const { return int(queues_.size()); }

    // Makes the backlog all the tasks from 0 to `count`.
    void deal(int count, Backlog& backlog) const;

    // Runs the backlog's tasks, but starts none after the deadline unless none has run yet. Returns how many are left
    // in it. Tasks must not throw. One caller at a time.
    int run(Task task, const void* closure, Backlog& backlog, Clock::time_point deadline);

  private:
    // The range's end above its next task. One addition both claims a task and shows whether it exists.
    struct alignas(128) Queue {
        std::atomic<uint64_t> ticket{0};

        bool has_work() const;
    };

    void serve(int thread);
    int work(int thread, Clock::time_point deadline);
    void stop();

    std::vector<Queue> queues_;
    Task task_ = nullptr;
    const void* closure_ = nullptr;
    alignas(128) std::atomic<int> finished_{0};  // a worker adds its tasks when it finds no more
    alignas(128) std::atomic<int> sleepers_{0};
    std::atomic<bool> stopping_{false};
    std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<std::thread> workers_;
};

}  // namespace visum
