#pragma once

#include <tensord/tensor.h>

#include <map>
#include <string_view>
#include <utility>

namespace tensord {
namespace internal {
struct BundleImpl;
struct Staging;
}  // namespace internal

using Metadata = std::map<std::string, std::string>;

// One version of the tensors under one name. It stays whole for as long as a handle to it or to a
// member lives, even if the name is rebound or deleted.
class TENSORD_API Bundle {
 public:
  using Item = std::pair<std::string, Tensor>;

  Bundle(const Bundle&) = default;  // With no move, so that no handle is ever empty.
  Bundle& operator=(const Bundle&) = default;
  ~Bundle() = default;

  const std::string& name() const& noexcept;
  const Metadata& metadata() const&;

  // Rises with each publication of the name, though not by one. Writes to members leave it alone.
  std::uint64_t version() const noexcept;

  // Whether the name has since been rebound or deleted. Makes no call to the daemon.
  bool stale() const noexcept;

  bool atomic() const noexcept;  // See StageOptions.

  // The members, in their order. A handle is made for each, which operator[] alone does not do.
  std::vector<Item>::const_iterator begin() const;
  std::vector<Item>::const_iterator end() const;
  std::size_t size() const noexcept;

  bool contains(std::string_view key) const;
  // Throws NotFound.
  const Tensor operator[](std::string_view key) const&;

  // As Tensor's, with one call to the daemon. The starts of the members' storages are in the
  // members' order. A write to one storage never stops another from following the store.
  std::vector<std::shared_ptr<void>> map_copy_on_write() const;

  Bundle pin_memory() const;  // As Tensor's, for every member of this version.

  // As Tensor's, for Store::claim_bundle(). It refers to this version.
  std::string make_reference(Timeout lifetime = kForever) const;

  Store store() const;

  // Locks every member at once.
  [[nodiscard]] Guard read(Timeout timeout = kForever) const;
  [[nodiscard]] Guard read(const ReadOptions& options) const;
  [[nodiscard]] Guard write(Timeout timeout = kForever) const;
  [[nodiscard]] Guard write(const WriteOptions& options) const;

  bool torn() const;        // Whether any member is.
  void clear_torn() const;  // Accepts every member's data as it is.

  // For a temporary, as in Tensor.
  std::string name() const&& { return name(); }
  Metadata metadata() const&& { return metadata(); }
  Tensor operator[](std::string_view key) && { return (*this)[key]; }

 private:
  friend struct internal::Access;
  explicit Bundle(std::shared_ptr<const internal::BundleImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<const internal::BundleImpl> impl_;
};

// The next version of a bundle, out of sight until commit(). Destroyed without that, or if its
// process dies, it is abandoned and its memory freed.
class TENSORD_API StagedBundle {
 public:
  StagedBundle(StagedBundle&& other) noexcept;
  StagedBundle& operator=(StagedBundle&& other) noexcept;
  ~StagedBundle();

  // The members, writable and at first zeros. Their version() is 0.
  const Bundle& members() const;
  const Tensor operator[](std::string_view key) const { return members()[key]; }

  // Creates or replaces the bundle atomically, and returns its version. Can succeed only once.
  std::uint64_t commit();

 private:
  friend struct internal::Access;
  explicit StagedBundle(std::unique_ptr<internal::Staging> staging);

  std::unique_ptr<internal::Staging> staging_;
};

}  // namespace tensord
