// What a sandbox needs of the place where its library runs.
#pragma once

#include <pthread.h>

#include <atomic>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "sfi_tainted.hpp"

namespace sfi {

// Any status but SFI_OK. After a fault, a time limit or a callback's exception, call reset().
struct error : std::runtime_error {
  error(sfi_status status, const std::string &message, std::function<const sfi_fault *()> fault = {})
      : std::runtime_error(message), status(status), fault_(std::move(fault)) {}
  // Null unless a domain stopped by itself or by time. It lasts as long as the exception.
  const sfi_fault *fault() const { return fault_ ? fault_() : nullptr; }
  sfi_status status;

 private:
  std::function<const sfi_fault *()> fault_;
};

namespace detail {

// Backends share these, so that a fork can hold them all, and its child find none held by a thread that it lacks.
// A holder must therefore take no other, and run none of the host's code.
inline std::mutex mutexes[32];
inline void lock_mutexes() {
  for (std::mutex &each : mutexes) each.lock();
}
inline void unlock_mutexes() {
  for (std::mutex &each : mutexes) each.unlock();
}
inline const int fork_handlers = pthread_atfork(lock_mutexes, unlock_mutexes, unlock_mutexes);
inline std::mutex &next_mutex() {
  static std::atomic<std::size_t> next;
  return mutexes[next++ % std::size(mutexes)];
}

class backend;
using host_function = std::function<void(backend &, const sfi_arguments &, std::uint64_t, sfi_results &)>;

// A backend owns these, and uses them again but never frees them, as a thread of the library may be
// on its way into one that has just been closed.
struct gate {
  backend *owner;
  std::shared_ptr<host_function> function;
  std::uint64_t pointer;
  bool predates_reset = false;
};

// An entry of the jump table, or else a function pointer from the domain.
struct target {
  std::size_t index;
  std::optional<std::uint64_t> pointer;
};

class backend {
 public:
  backend() = default;
  backend(const backend &) = delete;
  backend &operator=(const backend &) = delete;
  virtual ~backend() = default;

  virtual std::uint64_t call(std::size_t index, const std::uint64_t *words, std::size_t count) = 0;
  virtual sfi_results call(target, const sfi_arguments &, const void *stack, std::size_t size, std::size_t x87_count) = 0;
  virtual unsigned char *view(std::uint64_t address, std::size_t size, bool writable) = 0;
  virtual const char *view_string(std::uint64_t address, std::size_t limit) = 0;
  virtual std::uint64_t variable(std::size_t index) = 0;
  virtual std::uint64_t allocate(std::size_t size) = 0;
  virtual void free(std::uint64_t address) noexcept = 0;
  virtual std::uint64_t open_gate(gate &) = 0;
  virtual bool close_gate(std::uint64_t pointer) noexcept = 0;
  virtual void reset() = 0;

  gate &add_gate(host_function function) {
    auto shared = std::make_shared<host_function>(std::move(function));
    std::lock_guard lock(mutex_);
    if (spare_.empty()) return gates_.emplace_back(gate{this, std::move(shared), 0});
    gate &entry = *spare_.back();
    spare_.pop_back();
    entry.function = std::move(shared), entry.pointer = 0, entry.predates_reset = false;
    return entry;
  }
  void remove_gate(gate &entry) noexcept {
    bool is_closed = !entry.pointer || close_gate(entry.pointer);
    std::shared_ptr<host_function> dropped;
    std::lock_guard lock(mutex_);
    dropped.swap(entry.function);
    if (is_closed) entry.pointer = 0, spare_.push_back(&entry);
  }
  // The start-up code may call an import that makes a callback, whose gate outlasts the reset.
  void before_reset() {
    std::exception_ptr dropped;
    std::lock_guard lock(mutex_);
    for (gate &entry : gates_) entry.predates_reset = entry.pointer || entry.function;
    dropped = std::exchange(thrown_, nullptr);
  }
  void after_reset() {
    for (gate &entry : gates_)
      if (std::exchange(entry.predates_reset, false)) entry.pointer = 0, remove_gate(entry);
  }

  // No exception leaves this. The call into the library ends, and throws it again.
  template <class F> bool attempt(F body) noexcept {
    try {
      body();
      return true;
    } catch (...) {
      thrown_here() = std::current_exception();
      std::lock_guard lock(mutex_);
      if (!thrown_) thrown_ = thrown_here();
      return false;
    }
  }

 protected:
  static bool serve(gate &entry, const sfi_arguments &arguments, std::uint64_t stack, sfi_results &results) noexcept {
    backend &self = *entry.owner;
    return self.attempt([&] {
      std::unique_lock lock(self.mutex_);
      auto function = entry.function;
      lock.unlock();
      if (!function) throw error(SFI_HOST_ERROR, "the library used a callback that has been dropped");
      (*function)(self, arguments, stack, results);
    });
  }
  void rethrow() {
    std::unique_lock lock(mutex_);
    std::exception_ptr any = std::exchange(thrown_, nullptr), own = std::exchange(thrown_here(), nullptr);
    lock.unlock();
    if (own || any) std::rethrow_exception(own ? own : any);
  }

  std::list<gate> gates_;

 private:
  // It may be from a callback of another library, which this one called.
  static std::exception_ptr &thrown_here() {
    static thread_local std::exception_ptr thrown;
    return thrown;
  }

  std::mutex &mutex_ = next_mutex();
  std::vector<gate *> spare_;
  // It may be from one of the library's own threads.
  std::exception_ptr thrown_;
};

}  // namespace detail

// How to open a library.
struct options {
  // Limits and grants, or null.
  const sfi_config *config = nullptr;
  sfi_protect weakest = SFI_PROTECT_ALL;
  // Each is made by the function of its name in the library's `imports` namespace.
  std::vector<std::pair<std::string, detail::host_function>> imports;
  // Each binds imports to another domain, and comes from that library's `link_all()`.
  std::vector<std::function<void(const sfi_module *, sfi_config *)>> links;
};

}  // namespace sfi
