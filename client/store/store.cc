#include <deque>

#include "client/bundle/bundle_impl.h"
#include "client/store/first_names.h"
#include "client/tensor/operands.h"
#include "core/cast.h"
#include "core/names.h"
#include "ops/promotion.h"

namespace tensord {

using internal::Attached;
using internal::Draft;
using internal::Initial;
using internal::operation;
using internal::Outline;

namespace {

// From this size on, one more call to find a name taken is cheap beside the copy that it saves.
constexpr std::uint64_t kWorthAskingBytes = 1 << 20;

void check_prefix(std::string_view prefix) {
  if (!is_utf8(prefix)) fail_invalid("the prefix ", quote(prefix), " is not valid UTF-8");
}

MapMode access_for(bool readonly) { return readonly ? MapMode::kReadOnly : MapMode::kReadWrite; }

void check_not_sealed(const Attached& attached) {
  if (attached.segment->access() == MapMode::kReadOnly || !attached.segment->is_sealed()) return;
  fail(ErrorCode::kPermissionDenied,
       "a bundle with keep, persist or evictable can only be read; open it with readonly, or "
       "publish a new version");
}

Tensor tensor_from(const std::shared_ptr<internal::StoreImpl>& store, std::string_view name,
                   Attached attached) {
  internal::check_kind(attached, EntryKind::kTensor, name);
  check_not_sealed(attached);
  return make_tensor(store, std::move(attached.segment), std::string(name),
                     std::move(attached.contents.members.at(0)));
}

Layout layout_for_copy_of(const ops::Operand& source, std::optional<DType> wanted) {
  if (const auto* view = std::get_if<ops::View>(&source)) {
    return contiguous_layout({view->shape.begin(), view->shape.end()},
                             wanted.value_or(view->dtype));
  }
  if (wanted) return contiguous_layout({}, *wanted);
  const DType dtype = ops::result_type({&source});
  return contiguous_layout(
      {}, std::holds_alternative<std::uint64_t>(std::get<Scalar>(source).value()) ? DType::kUInt64
                                                                                  : dtype);
}

// What put() makes of one source, which must outlive this.
class Copy {
 public:
  Copy(const Operand& source, const PutOptions& options)
      : from_(operands_.add(source)),
        layout_(layout_for_copy_of(from_, options.dtype)),
        options_(options) {}

  std::uint64_t bytes() const { return nbytes(layout_); }

  Outline outline() const {
    Outline outline{EntryKind::kTensor};
    outline.add("", layout_.shape, layout_.dtype);
    if (options_.placement) outline.members[0].placement = *options_.placement;
    return outline;
  }

  internal::Place place() const {
    const auto* const view = std::get_if<ops::View>(&from_);
    return internal::place_for(
        options_.device.value_or(view != nullptr ? internal::device_of(*view) : Device()),
        options_);
  }

  Tensor fill(const Draft& draft) {
    Tensor tensor = draft.tensor();
    const shm::LockSet locks = operands_.lock();
    ops::copy({draft.storage_view(0, layout_)}, from_);
    return tensor;
  }

 private:
  internal::Operands operands_;
  ops::Operand from_;
  Layout layout_;
  const PutOptions& options_;
};

}  // namespace

std::string_view to_string(EntryKind kind) noexcept {
  switch (kind) {
    case EntryKind::kTensor: return "tensor";
    case EntryKind::kBundle: return "bundle";
    case EntryKind::kChannel: return "channel";
    case EntryKind::kTable: return "table";
  }
  return "unknown";
}

std::string_view to_string(Held state) noexcept {
  switch (state) {
    case Held::kNamed: return "named";
    case Held::kDeleted: return "deleted";
    case Held::kUnnamed: return "unnamed";
    case Held::kSlabs: return "slabs";
  }
  return "unknown";
}

void internal::check_kind(const Attached& attached, EntryKind wanted, std::string_view name) {
  if (attached.kind == wanted) return;
  const std::string remedy = attached.kind == EntryKind::kTensor    ? "use open"
                             : attached.kind == EntryKind::kChannel ? "use channel"
                             : attached.kind == EntryKind::kTable   ? "use table"
                             : wanted == EntryKind::kTensor
                                 ? "name one of its members as " + quote(str_cat(name, ":KEY"))
                                 : "use bundle";
  fail_invalid("it is a ", to_string(attached.kind), ", not a ", to_string(wanted), "; ", remedy);
}

const std::string& Store::socket() const& noexcept { return impl_->socket(); }

Tensor Store::create(Name name, const Shape& shape, DType dtype,
                     const CreateOptions& options) const {
  return operation("create", name, [&] {
    if (name) check_name(*name);
    const Layout layout = contiguous_layout(shape, dtype);
    if (name) return tensor_from(impl_, *name, impl_->create(*name, layout, options));

    check_fits(options.fill, dtype);
    const bool zeros = to_element(options.fill, dtype).bytes == Element{}.bytes;
    Tensor tensor = make_unnamed(impl_, layout, internal::place_for(options.device, options),
                                 zeros ? Initial::kZeros : Initial::kAnything);
    if (!zeros) ops::fill({internal::impl_of(tensor).view()}, options.fill);
    return tensor;
  });
}

Tensor Store::put(Name name, const Operand& source, const PutOptions& options) const {
  return operation("put", name, [&] {
    if (name) check_name(*name);
    Copy copy(source, options);
    if (name && !options.overwrite && copy.bytes() >= kWorthAskingBytes && impl_->contains(*name))
      fail(ErrorCode::kAlreadyExists, "the name is taken");
    Draft draft(impl_, name, copy.outline(), copy.place(), Initial::kAnything);
    Tensor tensor = copy.fill(draft);
    if (name) draft.commit(options.overwrite);
    return tensor;
  });
}

std::vector<Tensor> Store::put_many(const std::vector<std::pair<std::string, Operand>>& sources,
                                    const PutOptions& options) const {
  return with_context("put_many", [&] {
    check_name_count(sources.size());
    std::deque<Copy> copies;
    std::vector<Draft::Order> orders;
    for (const auto& source : sources) {
      with_context([&] { return quote(source.first); },
                   [&] {
                     const Copy& copy = copies.emplace_back(source.second, options);
                     orders.push_back({source.first, copy.outline(), copy.place()});
                   });
    }
    const std::vector<Draft> drafts = Draft::many(impl_, orders);
    std::vector<Tensor> tensors;
    tensors.reserve(drafts.size());
    for (std::size_t i = 0; i < drafts.size(); ++i) {
      with_context([&] { return quote(orders[i].name); },
                   [&] { tensors.push_back(copies[i].fill(drafts[i])); });
    }
    Draft::commit_all(drafts, options.overwrite);
    return tensors;
  });
}

std::vector<Tensor> Store::open_many(const std::vector<std::string>& names,
                                     const OpenOptions& options) const {
  return with_context("open_many", [&] {
    check_name_count(names.size());
    for (const std::string& name : names) parse_address(name);
    std::vector<Attached> all =
        impl_->open_many(names, access_for(options.readonly), options.timeout);
    std::vector<Tensor> tensors;
    tensors.reserve(names.size());
    for (std::size_t i = 0; i < names.size(); ++i) {
      with_context([&] { return quote(names[i]); },
                   [&] { tensors.push_back(tensor_from(impl_, names[i], std::move(all[i]))); });
    }
    return tensors;
  });
}

Tensor Store::open(std::string_view name, const OpenOptions& options) const {
  return operation("open", name, [&] {
    parse_address(name);
    return tensor_from(impl_, name,
                       impl_->open(name, access_for(options.readonly), 0, options.timeout));
  });
}

void Store::remove(std::string_view name) const {
  operation("delete", name, [&] {
    check_name(name);
    impl_->remove(name, std::nullopt);
  });
}

bool Store::contains(std::string_view name) const {
  try {
    parse_address(name);
  } catch (const Error&) {
    return false;  // Nothing can have such a name.
  }
  return operation("contains", name, [&] { return impl_->contains(name); });
}

std::vector<Entry> internal::list_first(const Store& store, std::string_view prefix,
                                        std::uint32_t limit) {
  return with_context("list", [&] {
    check_prefix(prefix);
    return Access::impl(store).list(prefix, limit);
  });
}

std::vector<Entry> Store::list(std::string_view prefix) const {
  return with_context("list", [&] {
    check_prefix(prefix);
    return impl_->list(prefix);
  });
}

Bundle Store::bundle(std::string_view name, const BundleOptions& options) const {
  return operation("bundle", name, [&] {
    check_name(name);
    Attached attached = impl_->open(name, access_for(options.readonly), options.newer_than,
                                    options.timeout, options.version);
    internal::check_kind(attached, EntryKind::kBundle, name);
    check_not_sealed(attached);
    return make_bundle(impl_, name, std::move(attached));
  });
}

void Store::close() const {
  with_context("close", [&] { impl_->close(); });
}

void Store::watch(std::string_view prefix, const std::function<bool(const Event&)>& on_event,
                  const std::function<void()>& on_ready) const {
  with_context("watch", [&] {
    check_prefix(prefix);
    impl_->watch(prefix, on_event, on_ready);
  });
}

Status Store::status() const {
  return with_context("status", [&] { return impl_->status(); });
}

LockReport Store::locks(std::string_view prefix) const {
  return with_context("locks", [&] {
    check_prefix(prefix);
    return impl_->locks(prefix);
  });
}

std::vector<Holder> Store::holders() const {
  return with_context("holders", [&] { return impl_->holders(); });
}

void Store::ping() const {
  with_context("ping", [&] { impl_->ping(true); });
}

void Store::shutdown(bool purge) const {
  with_context("shutdown", [&] { impl_->shutdown(purge); });
}

}  // namespace tensord
