#pragma once

#include <tensord/bundle.h>

#include <functional>
#include <memory>
#include <optional>

namespace tensord {
namespace internal {
class Follower;

// A Latest of any type.
class TENSORD_API AnyLatest {
 public:
  using Make = std::function<std::shared_ptr<const void>(const Bundle&)>;
  using Warn = std::function<void(const std::string&)>;

  AnyLatest(const Store& store, std::string_view name, Make make, Warn on_warning);
  AnyLatest(const AnyLatest&) = default;  // With no move, so that no handle is ever empty.
  AnyLatest& operator=(const AnyLatest&) = default;
  ~AnyLatest() = default;

  std::shared_ptr<const void> get(Timeout timeout) const;
  std::optional<std::uint64_t> version() const;
  void close() const noexcept;

 private:
  std::shared_ptr<Follower> follower_;
};
}  // namespace internal

// The object that was built for a bundle's newest good version, from Store::latest(). It closes
// with its last copy. In a forked child it goes on from the first call there.
template <typename T>
class Latest {
 public:
  // The newest object that is ready. Call it once for a request, and keep the result. It waits only
  // before the first is ready, and throws Unavailable if `make` or the store has failed by then.
  std::shared_ptr<T> get(Timeout timeout = kForever) const {
    return std::static_pointer_cast<T>(std::const_pointer_cast<void>(any_.get(timeout)));
  }

  // Of what get() would give now.
  std::optional<std::uint64_t> version() const { return any_.version(); }

  // Stops following, once a `make` that is running has returned. get() then throws Closed, and
  // requests keep what they have.
  void close() const noexcept { any_.close(); }

 private:
  friend class Store;
  explicit Latest(const internal::AnyLatest& any) : any_(any) {}

  internal::AnyLatest any_;
};

}  // namespace tensord
