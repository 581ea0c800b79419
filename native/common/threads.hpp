// A parallel loop whose threads survive fork(), which GNU OpenMP's do not.
#pragma once

#ifndef _WIN32
#include <unistd.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "common/simd.hpp"

namespace maxmargin {

// It tells a forked child from its parent, and Windows has no fork.
inline Index this_process() {
#ifdef _WIN32
  return 0;
#else
  return getpid();
#endif
}

// The helper threads of one calling thread. The caller works too, and never waits for a helper
// that has not started, so a busy machine costs no more than running alone.
class Team {
 public:
  static Team& of_this_thread() {
    struct Owner {
      std::unique_ptr<Team> team;
      // A forked child inherits the object but not its threads: abandon it, as joining would hang.
      void drop_if_forked() {
        if (team && team->process_ != this_process()) static_cast<void>(team.release());
      }
      ~Owner() { drop_if_forked(); }
    };
    thread_local Owner owner;
    owner.drop_if_forked();
    if (!owner.team) owner.team = std::make_unique<Team>();
    return *owner.team;
  }

  ~Team() {
    {
      std::lock_guard lock(mutex_);
      stopping_ = true;
      ++generation_;
    }
    wake_.notify_all();
    for (auto& helper : helpers_) helper.join();
  }

  void run(Index tasks, int threads, const std::function<void(Index)>& task) {
    hire(threads - 1);
    {
      std::lock_guard lock(mutex_);
      task_ = &task;
      tasks_ = tasks;
      next_ = 0;
      vacancies_ = threads - 1;
      ++generation_;
    }
    wake_.notify_all();
    work();
    {
      std::lock_guard lock(mutex_);
      vacancies_ = 0;
    }
    while (working_ > 0) std::this_thread::yield();
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  // The solver's loops follow each other closely, and waking a sleeping thread is slow.
  static constexpr std::chrono::microseconds kSpin{500};

  void hire(std::size_t count) {
    try {
      while (helpers_.size() < count) helpers_.emplace_back([this] { serve(); });
    } catch (const std::system_error&) {
      // At the system's limit on threads, fewer helpers give the same result.
    }
  }

  void serve() {
    for (std::uint64_t seen = 0;;) {
      const auto until = std::chrono::steady_clock::now() + kSpin;
      while (generation_ == seen && std::chrono::steady_clock::now() < until)
        std::this_thread::yield();
      {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [&] { return generation_ != seen; });
        if (stopping_) return;
        seen = generation_;
        if (vacancies_ == 0) continue;
        --vacancies_;
        ++working_;
      }
      work();
      --working_;
    }
  }

  void work() {
    try {
      for (Index i; (i = next_++) < tasks_;) (*task_)(i);
    } catch (...) {
      std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
  }

  const Index process_ = this_process();
  std::vector<std::thread> helpers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<std::uint64_t> generation_ = 0;
  std::atomic<Index> next_ = 0;
  std::atomic<int> working_ = 0;
  const std::function<void(Index)>* task_ = nullptr;
  Index tasks_ = 0;
  int vacancies_ = 0;
  bool stopping_ = false;
  std::exception_ptr failure_;
};

// Calls task(0) … task(tasks − 1) in any order. Tasks must write to separate memory, and their
// boundaries must not depend on `threads`: then neither does the result.
template <class Task>
void parallel_for(Index tasks, int threads, Task&& task) {
  if (threads <= 1 || tasks <= 1) {
    for (Index i = 0; i < tasks; ++i) task(i);
  } else {
    Team::of_this_thread().run(tasks, std::min<Index>(threads, tasks), std::ref(task));
  }
}

}  // namespace maxmargin
