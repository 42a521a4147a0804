// What a library has only in a fault domain: links to others, wrappers, shared memory and pools.
#pragma once

#include "sfi_domain.hpp"
#include "sfi_sandbox.hpp"

namespace sfi {

// A verified module. Copies share it.
class module {
 public:
  explicit module(const std::string &path, sfi_protect weakest = SFI_PROTECT_ALL) {
    sfi_module *made = nullptr;
    detail::check(sfi_module_open(path.c_str(), weakest, &made));
    handle_.reset(made, sfi_module_free);
  }
  module(const std::string &name, const void *bytes, std::size_t size, sfi_protect weakest = SFI_PROTECT_ALL) {
    sfi_module *made = nullptr;
    detail::check(sfi_module_from_bytes(name.c_str(), bytes, size, weakest, &made));
    handle_.reset(made, sfi_module_free);
  }
  const std::shared_ptr<sfi_module> &handle() const { return handle_; }

 private:
  std::shared_ptr<sfi_module> handle_;
};

// What an import can lead to with no C++ code in between: another library's `link`, or a constant.
class target {
 public:
  explicit target(sfi_target *made) : handle_(made, sfi_target_free) {}
  static target constant(std::uint64_t value) { return target(sfi_target_constant(value)); }

  // Adds a first argument that the caller can neither see nor forge. A pointer is the callee's own.
  target with_constant(tainted<std::uint64_t> value) && {
    detail::check(sfi_target_with_constant(get(), value.unsafe_unverified()));
    return std::move(*this);
  }
  template <class T> target with_constant(tainted<T *> pointer) && { return std::move(*this).with_constant(pointer.address()); }
  // An element of options::links, for one import.
  auto as(std::string name) && {
    return [name = std::move(name), kept = std::shared_ptr<sfi_target>(std::move(handle_))](const sfi_module *, sfi_config *config) {
      sfi_config_bind(config, name.c_str(), kept.get());
    };
  }
  sfi_target *get() const { return handle_.get(); }

 private:
  std::unique_ptr<sfi_target, void (*)(sfi_target *)> handle_;
};

// One call through a wrapped entry. Unless the wrapper decides it, it is passed on afterwards.
class crossing {
 public:
  explicit crossing(sfi_crossing &call) : call_(call) {}
  crossing(const crossing &) = delete;

  sfi_entries kind() const { return call_.kind; }
  // Of an import or a system call. An import's is the module's text.
  std::string_view name() const { return call_.name ? call_.name : ""; }
  // A system call's, or a callback's pointer.
  std::uint64_t number() const { return call_.number; }
  // One of the six integer registers.
  tainted<std::uint64_t> argument(std::size_t index) const { return word(index); }
  void set_argument(std::size_t index, tainted<std::uint64_t> value) { word(index) = value.unsafe_unverified(); }

  // These two throw if the callee fails. If the wrapper catches that, the caller goes on.
  tainted<std::uint64_t> proceed() { return finish(sfi_crossing_proceed(&call_)); }
  tainted<std::uint64_t> redirect(const target &to) { return finish(sfi_crossing_redirect(&call_, to.get())); }
  void answer(tainted<std::uint64_t> value) { finish(sfi_crossing_answer(&call_, value.unsafe_unverified())); }
  void refuse(int errno_value) { finish(sfi_crossing_refuse(&call_, errno_value)); }
  // For a system call that has proceeded, the line that `sfi-run --trace` prints.
  std::string trace() {
    const char *line = sfi_crossing_trace(&call_);
    return line ? line : "";
  }

 private:
  std::uint64_t &word(std::size_t index) const {
    if (index >= 6) throw invalid("there are only six integer registers");
    return call_.arguments.integer[index];
  }
  tainted<std::uint64_t> finish(sfi_status status) { return detail::check(status), call_.results.integer[0]; }

  sfi_crossing &call_;
};

using wrapper = std::shared_ptr<sfi_wrapper>;

// Memory at the same offset in each library that is given it. Copies are the same region.
class region {
 public:
  explicit region(std::size_t size, std::optional<std::uint32_t> offset = {}) {
    sfi_region *made = nullptr;
    detail::check(offset ? sfi_region_at(*offset, size, &made) : sfi_region_new(size, &made));
    handle_.reset(made, sfi_region_free);
  }
  std::uint32_t offset() const { return sfi_region_offset(get()); }
  std::size_t size() const { return sfi_region_size(get()); }
  // It serves in every library that has the region.
  template <class T> tainted<T *> pointer(std::size_t index = 0) const { return detail::at_address<T>(offset() + index); }
  // The index of the `count` elements that any sharer's pointer names. It throws unless they are all here.
  template <class T> std::size_t locate(tainted<T *> pointer, std::size_t count = 1) const {
    constexpr std::size_t step = sizeof(std::conditional_t<std::is_void_v<T>, char, T>);
    std::size_t index = 0, bytes = count <= size() ? count * step : SIZE_MAX;
    detail::check(sfi_region_locate(get(), pointer.address().unsafe_unverified(), bytes, &index));
    return index;
  }
  // The bytes themselves. Any thread may read and write them at any time, and so may the sharers.
  unsigned char *view() const { return static_cast<unsigned char *>(sfi_region_view(get())); }

  tainted<std::vector<unsigned char>> read(std::size_t index, std::size_t count) const {
    std::vector<unsigned char> bytes(count <= size() ? count : size() + 1);
    detail::check(sfi_region_read(get(), index, bytes.data(), bytes.size()));
    return tainted<std::vector<unsigned char>>(std::move(bytes));
  }
  template <class Container> void write(std::size_t index, const Container &from) {
    using T = typename Container::value_type;
    static_assert(detail::is_number<T>, "only numbers can be copied into a region");
    detail::check(sfi_region_write(get(), index, from.data(), from.size() * sizeof(T)));
  }
  sfi_region *get() const { return handle_.get(); }

 private:
  std::shared_ptr<sfi_region> handle_;
};

// Keeps a domain for each module and origin. A library's constructor leases one.
class pool {
 public:
  explicit pool(std::size_t limit, const sfi_config *config = nullptr) : handle_(sfi_pool_new(limit, config), sfi_pool_free) {}
  // Its leases never share a domain.
  static pool exclusive(std::size_t limit, const sfi_config *config = nullptr) {
    return pool(std::shared_ptr<sfi_pool>(sfi_pool_new_exclusive(limit, config), sfi_pool_free));
  }
  bool evict(const module &of, std::string_view origin) {
    return sfi_pool_evict(get(), of.handle().get(), origin.data(), origin.size());
  }
  std::size_t size() const { return sfi_pool_len(get()); }
  sfi_pool *get() const { return handle_.get(); }

 private:
  explicit pool(std::shared_ptr<sfi_pool> handle) : handle_(std::move(handle)) {}
  std::shared_ptr<sfi_pool> handle_;
};

// A function of the library hides a member of the same name, which is then `library.isolated::link(...)`.
class isolated : public sandbox {
 public:
  isolated(const module &of, const options &given, detail::interface described)
      : sandbox(std::make_unique<detail::domain_backend>(of.handle(), given, std::move(described))) {}
  isolated(pool &from, const module &of, std::string_view origin, detail::interface described)
      : sandbox(leased(from, of, origin, std::move(described))) {}

  // For the C API. Reset it only with reset().
  sfi_domain *domain() { return inside().domain(); }

  // Lets another library call the function `name`, with its arguments copied between the domains.
  target link(const std::string &name) {
    sfi_target *made = nullptr;
    detail::check(sfi_description_link(description().get(), domain(), name.c_str(), &made));
    return target(made);
  }
  // An element of options::links, for each import that is one of this library's functions.
  auto link_all() {
    return [described = description(), callee = domain()](const sfi_module *caller, sfi_config *config) {
      detail::check(sfi_description_link_all(described.get(), callee, caller, config));
    };
  }

  void rebind(const std::string &name, const target &to) { detail::check(sfi_rebind(domain(), name.c_str(), to.get())); }
  // Takes what a function of the library's `imports` namespace makes.
  void rebind(std::pair<std::string, detail::host_function> import) {
    rebind(import.first, target(inside().new_target(std::move(import.second))));
  }

  // A function pointer for the library, good until it is reset.
  template <class T = void> tainted<T *> add_callback(const target &to) {
    std::uint64_t pointer = 0;
    detail::check(sfi_add_target(domain(), to.get(), &pointer));
    return detail::at_address<T>(pointer);
  }

  // `name` chooses one import or system call. An exception from `function` ends the call.
  wrapper wrap(std::function<void(crossing &)> function, sfi_entries entries = SFI_ALL, const char *name = nullptr) {
    sfi_wrapper *made = nullptr;
    inside().refuse_if_leased();
    auto *data = new wrapping{&inside(), std::move(function)};
    detail::check(sfi_wrap_owning(domain(), entries, name, enter, data, detail::domain_backend::destroy<wrapping>, &made));
    return wrapper(made, sfi_wrapper_free);
  }
  void unwrap(const wrapper &made) { detail::check(sfi_unwrap(domain(), made.get())); }

  template <class T = void> tainted<T *> share(const region &shared, bool writable) {
    std::uint64_t address = 0;
    detail::check(sfi_share(domain(), shared.get(), writable, &address));
    return detail::at_address<T>(address);
  }
  void unshare(const region &shared) { detail::check(sfi_unshare(domain(), shared.get())); }
  // Maps whole pages of a region only while `body` runs, which is given a pointer to them.
  template <class T = void, class F>
  void lend(const region &shared, std::size_t start, std::size_t size, bool writable, F body) {
    auto run = [&](std::uint64_t address) { return inside().attempt([&] { body(detail::at_address<T>(address)); }); };
    auto call = [](sfi_domain *, void *data, std::uint64_t address) {
      return (*static_cast<decltype(run) *>(data))(address) ? SFI_OK : SFI_HOST_ERROR;
    };
    inside().check(sfi_lend(domain(), shared.get(), start, size, writable, call, &run));
  }

 private:
  struct wrapping {
    detail::backend *owner;
    std::function<void(crossing &)> function;
  };
  static sfi_status enter(sfi_domain *, void *data, sfi_crossing *call) noexcept {
    auto &[owner, function] = *static_cast<wrapping *>(data);
    crossing shown(*call);
    return owner->attempt([&, &function = function] { function(shown); }) ? SFI_OK : SFI_HOST_ERROR;
  }
  static std::unique_ptr<detail::backend> leased(pool &from, const module &of, std::string_view origin,
                                                 detail::interface described) {
    sfi_lease *made = nullptr;
    detail::check(sfi_pool_get(from.get(), of.handle().get(), origin.data(), origin.size(), &made));
    std::shared_ptr<sfi_lease> lease(made, sfi_lease_free);
    return std::make_unique<detail::domain_backend>(of.handle(), sfi_lease_domain(made), lease, std::move(described));
  }
  detail::domain_backend &inside() { return static_cast<detail::domain_backend &>(sfi_backend()); }
  std::shared_ptr<sfi_description> description() {
    sfi_description *made = nullptr;
    detail::check(sfi_description_parse(inside().links().data(), inside().links().size(), &made));
    return std::shared_ptr<sfi_description>(made, sfi_description_free);
  }
};

}  // namespace sfi
