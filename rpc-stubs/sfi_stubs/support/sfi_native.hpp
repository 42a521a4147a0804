// The backend of `--backend none`: the library is plainly linked, and nothing is isolated.
// Build sfi_native.s into the program.
#pragma once

#include <atomic>
#include <cstdlib>

#include "sfi_backend.hpp"

namespace sfi::detail {

struct native_call {
  const void *function;
  const sfi_arguments *arguments;
  const void *stack;
  std::size_t size, x87_count;
  sfi_results *results;
  void *frame;
};

struct native_entry {
  void *(*function)(void *, const sfi_arguments *, std::uint64_t, sfi_results *);
  std::atomic<void *> data;
};

constexpr std::size_t native_thunk_count = 1024, native_thunk_size = 16;

extern "C" {
bool sfi_native_call(native_call *);
void sfi_native_thunks();
extern native_entry sfi_native_table[native_thunk_count];
}

class native_backend final : public backend {
 public:
  native_backend(std::vector<void (*)()> functions, std::vector<void *> variables)
      : functions_(std::move(functions)), variables_(std::move(variables)) {}
  ~native_backend() override { close_gates(); }

  std::uint64_t call(std::size_t index, const std::uint64_t *words, std::size_t count) override {
    sfi_arguments arguments{};
    std::size_t first = count < 6 ? count : 6;
    memcpy(arguments.integer, words, 8 * first);
    return call({index, {}}, arguments, words + first, 8 * (count - first), 0).integer[0];
  }
  sfi_results call(target to, const sfi_arguments &arguments, const void *stack, std::size_t size,
                   std::size_t x87_count) override {
    if (stopped_) throw error(SFI_NEEDS_RESET, "an earlier call did not return, so the library must be reset");
    sfi_results results{};
    const void *function = to.pointer ? view(*to.pointer, 1, false) : reinterpret_cast<void *>(functions_[to.index]);
    native_call frame{function, &arguments, stack, size, x87_count, &results, nullptr};
    running inner{this, &frame, innermost()};
    innermost() = &inner;
    bool returned = sfi_native_call(&frame);
    innermost() = inner.outer;
    if (returned) return results;
    stopped_ = true;
    rethrow();
    throw error(SFI_HOST_ERROR, "a callback that has been dropped ended the call");
  }
  unsigned char *view(std::uint64_t address, std::size_t size, bool) override {
    if (size >= SFI_DOMAIN_SIZE || (size && (address < 4096 || address + size < address)))
      throw error(SFI_BAD_RANGE, "a range is null, or would not fit a domain");
    return reinterpret_cast<unsigned char *>(address);
  }
  const char *view_string(std::uint64_t address, std::size_t limit) override {
    auto text = reinterpret_cast<const char *>(view(address, 1, false));
    if (limit < SFI_DOMAIN_SIZE && strnlen(text, limit) == limit)
      throw error(SFI_BAD_RANGE, "a string does not end within its limit");
    return text;
  }
  std::uint64_t variable(std::size_t index) override { return reinterpret_cast<std::uint64_t>(variables_[index]); }
  std::uint64_t allocate(std::size_t size) override {
    if (void *block = std::malloc(size)) return reinterpret_cast<std::uint64_t>(block);
    throw error(SFI_OUT_OF_MEMORY, "malloc failed");
  }
  void free(std::uint64_t address) noexcept override { std::free(reinterpret_cast<void *>(address)); }
  std::uint64_t open_gate(gate &entry) override {
    // In rotation, so that a stale pointer stays dead for as long as it can.
    static std::atomic<std::size_t> next;
    for (std::size_t tried = 0; tried < native_thunk_count; tried++) {
      std::size_t index = next++ % native_thunk_count;
      void *unused = nullptr;
      if (!sfi_native_table[index].data.compare_exchange_strong(unused, &entry)) continue;
      sfi_native_table[index].function = enter;
      return thunks() + index * native_thunk_size;
    }
    throw error(SFI_INVALID, "all the thunks for callbacks are in use");
  }
  bool close_gate(std::uint64_t pointer) noexcept override {
    sfi_native_table[(pointer - thunks()) / native_thunk_size].data = nullptr;
    return true;
  }
  // The library's own state stays as it is.
  void reset() override {
    for (running *each = innermost(); each; each = each->outer)
      if (each->owner == this) throw error(SFI_BUSY, "the library is busy with a call");
    close_gates();
    stopped_ = false;
  }

 private:
  struct running {
    native_backend *owner;
    native_call *call;
    running *outer;
  };
  static running *&innermost() {
    static thread_local running *call;
    return call;
  }
  static std::uint64_t thunks() { return reinterpret_cast<std::uint64_t>(&sfi_native_thunks); }
  static void *enter(void *data, const sfi_arguments *arguments, std::uint64_t stack, sfi_results *results) noexcept {
    auto *entry = static_cast<gate *>(data);
    auto *self = entry ? static_cast<native_backend *>(entry->owner) : nullptr;
    if (self && serve(*entry, *arguments, stack, *results) && !self->stopped_) return nullptr;
    // There is no call to end if the library was entered behind the stubs' back.
    if (!innermost()) std::terminate();
    return innermost()->call->frame;
  }
  void close_gates() {
    for (gate &each : gates_)
      if (each.pointer) close_gate(std::exchange(each.pointer, 0));
  }

  std::vector<void (*)()> functions_;
  std::vector<void *> variables_;
  std::atomic<bool> stopped_{false};
};

}  // namespace sfi::detail
