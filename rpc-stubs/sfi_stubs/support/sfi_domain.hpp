// The backend that runs the library in a fault domain.
#pragma once

#include <string_view>

#include "sfi_backend.hpp"

namespace sfi::detail {

// The exception owns the failure, as destructors may fail in their turn while it is on its way.
[[noreturn, gnu::cold, gnu::noinline]] inline void throw_error(sfi_status status) {
  std::shared_ptr<sfi_error> failure(sfi_error_of(status), sfi_error_free);
  throw error(status, sfi_error_message(failure.get()), [failure] { return sfi_error_fault(failure.get()); });
}

inline void check(sfi_status status) {
  if (status != SFI_OK) throw_error(status);
}

// What generated code says of its library.
struct interface {
  std::vector<const char *> functions, variables;
  std::string_view links;
};

class domain_backend final : public backend {
 public:
  // Starts a new domain.
  domain_backend(std::shared_ptr<sfi_module> module, const options &given, interface described)
      : domain_backend(std::move(module), nullptr, nullptr, std::move(described)) {
    std::unique_ptr<sfi_config, void (*)(sfi_config *)> config(
        given.config ? sfi_config_clone(given.config) : sfi_config_new(), sfi_config_free);
    for (const auto &link : given.links) link(module_.get(), config.get());
    for (const auto &[name, function] : given.imports) {
      sfi_target *target = new_target(function);
      sfi_config_bind(config.get(), name.c_str(), target);
      sfi_target_free(target);
    }
    sfi_domain *domain = nullptr;
    check(sfi_domain_new(module_.get(), config.get(), &domain));
    if (!domain_) domain_ = domain;
    is_owner_ = true;
  }
  // Uses a domain for as long as `lease` keeps it.
  domain_backend(std::shared_ptr<sfi_module> module, sfi_domain *domain, std::shared_ptr<void> lease, interface described)
      : module_(std::move(module)), described_(std::move(described)), lease_(std::move(lease)), domain_(domain) {
    for (const char *name : described_.functions) check(sfi_module_function(module_.get(), name, &table_.emplace_back()));
  }
  ~domain_backend() override {
    // A call in progress would go on to use what is being destroyed.
    if (is_owner_ && sfi_domain_free(domain_) != SFI_OK) std::terminate();
    if (!lease_) return;
    for (gate &entry : gates_)
      if (entry.pointer) close_gate(entry.pointer);
  }

  sfi_domain *domain() const { return domain_; }
  std::string_view links() const { return described_.links; }
  // Host functions and wrappers refer to this backend, which a pool's domain would outlive.
  void refuse_if_leased() const {
    if (lease_) throw error(SFI_INVALID, "a pool's domain takes host functions and wrappers from the pool's configuration");
  }
  template <class T> static void destroy(void *data) noexcept { delete static_cast<T *>(data); }
  // The loader destroys `function` once nothing can call it.
  sfi_target *new_target(host_function function) {
    refuse_if_leased();
    auto shared = std::make_shared<host_function>(std::move(function));
    return sfi_target_new_owning(enter, new gate{this, std::move(shared), 0}, destroy<gate>);
  }
  static sfi_status enter(sfi_domain *domain, void *data, const sfi_arguments *arguments, std::uint64_t stack,
                          sfi_results *results) noexcept {
    gate &entry = *static_cast<gate *>(data);
    // An import may be called before sfi_domain_new has returned.
    if (auto &self = *static_cast<domain_backend *>(entry.owner); !self.domain_) self.domain_ = domain;
    return serve(entry, *arguments, stack, *results) ? SFI_OK : SFI_HOST_ERROR;
  }
  void check(sfi_status status) {
    if (status != SFI_OK) fail(status);
  }

  std::uint64_t call(std::size_t index, const std::uint64_t *words, std::size_t count) override {
    std::uint64_t result;
    check(sfi_call(domain_, &table_[index], words, count, &result));
    return result;
  }
  sfi_results call(target to, const sfi_arguments &arguments, const void *stack, std::size_t size,
                   std::size_t x87_count) override {
    sfi_function function{};
    if (to.pointer)
      check(sfi_module_function_at(module_.get(), *to.pointer, &function));
    else
      function = table_[to.index];
    sfi_results results;
    check(sfi_call_with(domain_, &function, &arguments, stack, size, x87_count, &results));
    return results;
  }
  unsigned char *view(std::uint64_t address, std::size_t size, bool writable) override {
    void *bytes;
    check(sfi_view(domain_, address, size, writable, &bytes));
    return static_cast<unsigned char *>(bytes);
  }
  const char *view_string(std::uint64_t address, std::size_t limit) override {
    const char *text;
    check(sfi_view_string(domain_, address, limit, &text));
    return text;
  }
  std::uint64_t variable(std::size_t index) override {
    std::uint64_t address;
    check(sfi_variable(domain_, described_.variables[index], &address));
    return address;
  }
  std::uint64_t allocate(std::size_t size) override {
    std::uint64_t address;
    check(sfi_allocate(domain_, size, &address));
    return address;
  }
  void free(std::uint64_t address) noexcept override { sfi_free(domain_, address); }
  std::uint64_t open_gate(gate &entry) override {
    std::uint64_t pointer;
    check(sfi_add_callback(domain_, enter, &entry, &pointer));
    return pointer;
  }
  bool close_gate(std::uint64_t pointer) noexcept override { return sfi_remove_callback(domain_, pointer) == SFI_OK; }
  void reset() override { check(sfi_domain_reset(domain_)); }

 private:
  [[noreturn, gnu::cold, gnu::noinline]] void fail(sfi_status status) {
    if (status == SFI_HOST_ERROR) rethrow();
    throw_error(status);
  }

  std::shared_ptr<sfi_module> module_;
  interface described_;
  std::vector<sfi_function> table_;
  std::shared_ptr<void> lease_;
  sfi_domain *domain_;
  bool is_owner_ = false;
};

}  // namespace sfi::detail
