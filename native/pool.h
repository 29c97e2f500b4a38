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

// Whoever is free claims the next task. The caller waits for tasks, never for threads, so a worker that is asleep
// holds nobody up; one that is descheduled in the middle of a task does.
class Pool {
  public:
    using Task = void (*)(const void* closure, int task, int thread);

    explicit Pool(int threads);
    ~Pool() { stop(); }

    int threads() const { return int(workers_.size()) + 1; }

    // Runs the tasks from `first` up to `count`, but starts none after the deadline unless none has run yet.
    // Returns the first task that did not run. Tasks must not throw. One caller at a time.
    int run(Task task, const void* closure, int first, int count, Clock::time_point deadline);

  private:
    void serve(int thread);
    bool has_work() const;
    bool run_one(int thread);
    void stop();

    // The task count above the next task's number. One addition both claims a task and shows whether it exists.
    alignas(64) std::atomic<uint64_t> ticket_{0};
    Task task_ = nullptr;
    const void* closure_ = nullptr;
    alignas(64) std::atomic<int> finished_{0};
    alignas(64) std::atomic<int> sleepers_{0};
    std::atomic<bool> stopping_{false};
    std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<std::thread> workers_;
};

}  // namespace visum
