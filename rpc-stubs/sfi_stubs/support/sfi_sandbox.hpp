// The base of each generated library class: its memory, its callbacks, and pointer arguments.
#pragma once

#include <array>
#include <string_view>

#include "sfi_calls.hpp"

namespace sfi {
namespace detail {

template <class T> struct as_given {
  using type = T;
};

// Gives something back when it is destroyed, unless the library was reset or destroyed first.
template <class T> class handle {
 public:
  using epoch = std::weak_ptr<backend *>;

  handle() = default;
  handle(tainted<T *> pointer, epoch owner, std::function<void(backend &)> release)
      : pointer_(pointer), owner_(std::move(owner)), release_(std::move(release)) {}
  handle(handle &&other) noexcept { swap(other); }
  handle &operator=(handle other) noexcept { return swap(other), *this; }
  ~handle() {
    if (auto owner = owner_.lock()) release_(**owner);
  }

  tainted<T *> pointer() const {
    if (owner_.expired()) throw invalid("a handle is empty, or is from before a reset");
    return pointer_;
  }
  template <class U, class = std::enable_if_t<std::is_convertible_v<T *, U *>>>
  operator tainted<U *>() const & {
    return pointer();
  }
  // It is then the library's to free, or stays until a reset.
  tainted<T *> release() {
    tainted<T *> kept = pointer();
    owner_.reset();
    return kept;
  }

 private:
  void swap(handle &other) noexcept {
    std::swap(pointer_, other.pointer_), owner_.swap(other.owner_), release_.swap(other.release_);
  }

  tainted<T *> pointer_;
  epoch owner_;
  std::function<void(backend &)> release_;
};

template <class T> constexpr bool is_byte = std::is_void_v<T> || std::is_same_v<unit<T>, char> ||
                                            std::is_same_v<unit<T>, unsigned char>;
template <class From, class To>
constexpr bool stands_for = std::is_same_v<unit<From>, unit<To>> || std::is_void_v<To> || (is_byte<From> && is_byte<To>);

template <class T, class = void> constexpr bool is_container = false;
template <class T>
constexpr bool is_container<T, std::void_t<typename T::value_type, decltype(std::declval<T>().data())>> = true;

template <class T> struct element_of {
  static_assert(is_number<T> && !std::is_same_v<T, bool>, "only numbers and tainted values can be copied into a domain");
  using type = T;
};
template <class T> struct element_of<tainted<T>> : as_given<T> {
  static_assert(!std::is_same_v<T, bool>, "a domain can put any byte in a bool, so use unsigned char");
};

// Says which function and parameter a failed copy was for. A domain's own fault stays as it is.
template <class F> auto about(const char *name, F copy) try {
  return copy();
} catch (const error &failure) {
  if (failure.status != SFI_BAD_RANGE && failure.status != SFI_OUT_OF_MEMORY) throw;
  throw error(failure.status, name + std::string(": ") + failure.what());
} catch (const invalid &failure) {
  throw invalid(name + std::string(": ") + failure.what());
}

inline std::size_t checked_size(std::uint64_t count, std::size_t step) {
  std::size_t size = sfi_size_of(count, step);
  if (size == SIZE_MAX) throw error(SFI_BAD_RANGE, SFI_NO_LENGTH);
  return size;
}

template <class T> sfi_length length_at(backend &owner, tainted<T *> pointer) {
  std::uint64_t address = pointer.address().unsafe_unverified();
  if (!address) return -1;
  return from_bytes<std::remove_cv_t<T>>(owner.view(address, sizeof(T), false)).unsafe_unverified();
}

}  // namespace detail

// Zeroed memory in the domain, freed with this handle.
template <class T> class owned : public detail::handle<T> {
 public:
  using detail::handle<T>::handle;
  auto operator->() const { return this->pointer().operator->(); }
};

// A function pointer for the library. Calling it after this handle is gone ends the call.
template <class Signature> using callback = detail::handle<Signature>;

// A pointer parameter. It takes a pointer into the domain, or something that knows its own size and
// is copied for the call: any container for input, and a tainted value or vector for output.
template <class T, bool IsString = false> class argument {
 public:
  template <class Given> argument(Given &&given) {
    using G = detail::bare<Given>;
    if constexpr (std::is_pointer_v<std::decay_t<G>>) {
      static_assert(IsString && std::is_convertible_v<Given, const char *>,
                    "a host pointer cannot enter a domain: pass a container, or use allocate() or copy_in()");
      if (const char *text = reinterpret_cast<const char *>(given)) host<char>(text, strlen(text));
    } else if constexpr (std::is_convertible_v<Given, tainted<T *>> && !std::is_integral_v<G>) {
      tainted<T *> pointer = given;
      address_ = pointer.address().unsafe_unverified();
    } else if constexpr (detail::is_container<G>) {
      static_assert(std::is_const_v<T>, "the library may write here, so pass an sfi::tainted<std::vector<T>>");
      host<typename detail::element_of<typename G::value_type>::type>(given.data(), given.size());
    } else {
      static_assert(detail::is_tainted<G>, "this is not a pointer into a domain, a container or a tainted value");
      static_assert(std::is_const_v<T> || std::is_same_v<Given, G &>, "the library may write here, so pass a variable");
      using U = typename detail::inside<G>::type;
      auto &raw = detail::access::raw(given);
      if constexpr (detail::is_container<U>)
        host<typename detail::element_of<typename U::value_type>::type>(raw.data(), raw.size());
      else
        host<typename detail::element_of<std::conditional_t<detail::is_number<U>, U, G>>::type>(&raw, 1);
    }
  }
  argument(const argument &) = delete;

  // The rest is for the stubs. `count` is the length that the library has been told, in elements.
  tainted<T *> enter(detail::backend &owner, const char *name, sfi_direction direction, std::optional<std::uint64_t> count) {
    name_ = name;
    if (shape_ || address_) detail::about(name_, [&] { copy_in(owner, direction, count); });
    return detail::at_address<T>(address_);
  }
  // `filled` is how many elements the library says that it has written.
  void leave(detail::backend &owner, std::optional<std::uint64_t> filled = {}) {
    static_assert(!std::is_const_v<T>);
    if (!shape_) return;
    detail::about(name_, [&] {
      std::size_t size = filled ? detail::checked_size(*filled, step) : size_;
      if (filled && size > capacity_) throw error(SFI_BAD_RANGE, SFI_OVERFILLED);
      if (size) memcpy(const_cast<void *>(host_), owner.view(address_, size, false), size);
    });
  }

 private:
  static constexpr std::size_t step = detail::shape<detail::unit<T>>.size;

  void copy_in(detail::backend &owner, sfi_direction direction, std::optional<std::uint64_t> count) {
    std::size_t size = capacity_ = count ? detail::checked_size(*count, step) : size_;
    if (!shape_) return void(owner.view(address_, size, false));
    if (size > size_ || (!count && size && size < step)) {
      std::string wanted = std::to_string(count ? size : step);
      throw error(SFI_BAD_RANGE, "its length is " + wanted + " bytes, and its buffer has " + std::to_string(size_));
    }
    if (IsString && size && memchr(host_, 0, size)) throw invalid("a C string cannot hold a zero");
    size_ = size = (size + shape_->size - 1) / shape_->size * shape_->size;
    address_ = copy_.allocate(owner, size, shape_->align);
    unsigned char *view = owner.view(address_, size + 1, true);
    std::size_t given = direction & SFI_IN ? size : 0;
    sfi_copy_data(view, host_, given / shape_->size, shape_);
    memset(view + given, 0, size + 1 - given);
  }
  template <class U> void host(const void *bytes, std::size_t count) {
    static_assert(detail::stands_for<U, T> && detail::shape<U>.size != 0, "the elements are of the wrong type");
    host_ = bytes, shape_ = &detail::shape<U>, size_ = count * shape_->size;
  }

  std::uint64_t address_ = 0;
  const void *host_ = nullptr;
  const sfi_shape *shape_ = nullptr;
  // `size_` is rounded up to the host's elements.
  std::size_t size_ = 0, capacity_ = 0;
  const char *name_ = nullptr;
  detail::scratch copy_;
};

// Many threads may use it at once if its module was built with --threads, but none during a reset.
// A function of the library hides a member of the same name, which is then `library.sandbox::read(...)`.
class sandbox {
 public:
  explicit sandbox(std::unique_ptr<detail::backend> backend) : backend_(std::move(backend)) {}
  sandbox(const sandbox &) = delete;
  sandbox &operator=(const sandbox &) = delete;

  template <class T> owned<T> allocate(tainted<std::uint64_t> count = 1) {
    constexpr sfi_shape shape = detail::shape<detail::unit<T>>;
    std::size_t size = sfi_size_of(count.unsafe_unverified(), shape.size);
    if (size >= SFI_DOMAIN_SIZE) throw error(SFI_BAD_RANGE, "a length does not fit a domain");
    std::size_t slack = shape.align > 16 ? shape.align - 1 : 0;
    std::uint64_t block = backend_->allocate(size + slack), address = (block + slack) & ~std::uint64_t(slack);
    owned<T> made(detail::at_address<T>(address), epoch_, [block](detail::backend &owner) { owner.free(block); });
    if (size) memset(backend_->view(address, size, true), 0, size);
    return made;
  }
  // A zero element follows the copy, so that it can be a string.
  template <class Container> auto copy_in(const Container &from) {
    using T = typename detail::element_of<typename Container::value_type>::type;
    owned<T> made = allocate<T>(from.size() + 1);
    write_array(made, from);
    return made;
  }

  // These take a tainted pointer or a handle. Each copies, and throws if the range is bad.
  template <class P> auto read(const P &from) { return read_at(detail::taint(from)); }
  template <class T> tainted<T> read(const bits<T> &field) {
    return detail::get_bits<T>(backend_->view(field.first_byte, detail::bytes_of(field), false), field.shift, field.width);
  }
  template <class P, class V> void write(const P &to, const V &value) { write_at(detail::taint(to), value); }
  template <class T, class V> void write(const bits<T> &field, const V &value) {
    detail::set_bits<T>(backend_->view(field.first_byte, detail::bytes_of(field), true), field.shift, field.width, value);
  }
  template <class P> auto read_array(const P &from, tainted<std::uint64_t> count) {
    return read_array_at(detail::taint(from), count.unsafe_unverified());
  }
  template <class P, class Container> void write_array(const P &to, const Container &from) {
    write_array_at(detail::taint(to), from);
  }
  // The string must end within `limit` bytes.
  tainted<std::string> read_string(tainted<const char *> from, std::size_t limit = SIZE_MAX) {
    return tainted<std::string>(backend_->view_string(from.address().unsafe_unverified(), limit));
  }

  // Its C type follows from its parameters, which are tainted, and its result.
  template <class F> auto callback(F function) {
    using Signature = typename detail::signature_of<decltype(std::function(function))>::type;
    detail::gate *entry = &backend_->add_gate(detail::stub_for<Signature>::wrap(std::move(function)));
    try {
      entry->pointer = backend_->open_gate(*entry);
    } catch (...) {
      backend_->remove_gate(*entry);
      throw;
    }
    auto release = [entry](detail::backend &owner) { owner.remove_gate(*entry); };
    return sfi::callback<Signature>(detail::at_address<Signature>(entry->pointer), epoch_, release);
  }

  // Calls a function pointer that came out of the domain.
  template <class R, class... A>
  detail::outcome<R> call(tainted<R (*)(A...)> function, const typename detail::as_given<tainted<A>>::type &...given) {
    return detail::call_general<R>(*backend_, {0, function.address().unsafe_unverified()}, given...);
  }

  // Starts the library afresh. Earlier handles are then empty.
  void reset() {
    backend_->before_reset();
    try {
      backend_->reset();
    } catch (const error &failure) {
      if (failure.status != SFI_BUSY) forget();
      throw;
    } catch (...) {
      forget();
      throw;
    }
    forget();
  }

 protected:
  detail::backend &sfi_backend() { return *backend_; }

  // Copies out a result, a string if it has no count, and then has the library free it if it should.
  template <class T>
  auto sfi_fetch(const char *name, tainted<T *> from, std::optional<std::uint64_t> count, std::optional<std::size_t> release) {
    tainted<std::optional<std::string>> copy;
    if (from.is_null().unsafe_unverified()) return copy;
    detail::access::raw(copy) = detail::about(name, [&] {
      if (!count) return read_string(from.template cast<const char *>()).unsafe_unverified();
      std::size_t size = detail::checked_size(*count, detail::shape<detail::unit<T>>.size);
      return std::string(reinterpret_cast<const char *>(view(from, size, false)), size);
    });
    if (release) detail::call<void>(*backend_, *release, from);
    return copy;
  }

 private:
  void forget() {
    epoch_ = std::make_shared<detail::backend *>(backend_.get());
    backend_->after_reset();
  }
  template <class T> unsigned char *view(tainted<T *> pointer, std::size_t size, bool writable) {
    return backend_->view(pointer.address().unsafe_unverified(), size, writable);
  }
  template <class T> auto read_at(tainted<T *> from) {
    static_assert(!detail::is_array<T>, "for an array, use at()");
    return detail::from_bytes<std::remove_cv_t<T>>(view(from, detail::shape<T>.size, false));
  }
  template <class T> void write_at(tainted<T *> to, const typename detail::as_given<tainted<T>>::type &value) {
    static_assert(!std::is_const_v<T>, "this points to const");
    sfi_copy_data(view(to, detail::shape<T>.size, true), &detail::access::raw(value), 1, &detail::shape<T>);
  }
  template <class T> auto read_array_at(tainted<T *> from, std::uint64_t count) {
    using U = detail::unit<T>;
    using Element = std::conditional_t<detail::is_number<U>, U, tainted<U>>;
    static_assert(sizeof(Element) == detail::shape<U>.size && !std::is_same_v<U, bool>);
    std::size_t size = sfi_size_of(count, sizeof(Element));
    const unsigned char *bytes = view(from, size, false);
    std::vector<Element> copy(count);
    if (size) memcpy(static_cast<void *>(copy.data()), bytes, size);
    return tainted<std::vector<Element>>(std::move(copy));
  }
  template <class T, class Container> void write_array_at(tainted<T *> to, const Container &from) {
    using U = typename detail::element_of<typename Container::value_type>::type;
    static_assert(!std::is_const_v<T> && detail::stands_for<U, T>, "the elements are const, or of the wrong type");
    sfi_copy_data(view(to, from.size() * detail::shape<U>.size, true), from.data(), from.size(), &detail::shape<U>);
  }

  std::unique_ptr<detail::backend> backend_;
  // Destroyed first, so that handles which callbacks hold find it gone.
  std::shared_ptr<detail::backend *> epoch_ = std::make_shared<detail::backend *>(backend_.get());
};

}  // namespace sfi
