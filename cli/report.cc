#include "cli/report.h"

#include <algorithm>

#include "core/text.h"

namespace tensord::cli {
namespace {

using Row = std::vector<std::string>;

bool is_table(const Json& value) {
  return value.is_array() && !value.empty() && value[0].is_object();
}

std::string cell(const std::string& key, const Json& value) {
  if (value.is_null()) return "-";
  if (value.is_string()) return printable(value.get<std::string>());
  if (value.is_boolean()) return value.get<bool>() ? "yes" : "no";
  if (value.is_number() && key.ends_with("bytes")) return format_bytes(value);
  if (!value.is_array()) return printable(value.dump());
  std::string list;
  for (const Json& item : value) list += (list.empty() ? "" : ", ") + cell(key, item);
  return "[" + list + "]";
}

std::string heading(const std::string& key) {
  std::string text = key == "nbytes" ? "size" : key.substr(0, key.rfind("_bytes"));
  std::replace(text.begin(), text.end(), '_', ' ');
  return text;
}

void print_rows(std::ostream& out, const std::vector<Row>& rows) {
  const auto width = [](const std::string& text) {
    return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xC0) != 0x80; });
  };
  std::vector<std::ptrdiff_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width(row[i]));
  }
  for (const Row& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i) {
      out << row[i] << std::string(static_cast<std::size_t>(widths[i] - width(row[i]) + 2), ' ');
    }
    out << row.back() << '\n';
  }
}

void print_table(std::ostream& out, const Json& objects) {
  std::vector<Row> rows(1);
  for (const auto& field : objects[0].items()) {
    std::string& title = rows[0].emplace_back(heading(field.key()));
    for (char& c : title) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  }
  for (const Json& object : objects) {
    Row& row = rows.emplace_back();
    for (const auto& field : object.items()) row.push_back(cell(field.key(), field.value()));
  }
  print_rows(out, rows);
}

Json disk_version_of(const Entry& entry) {
  return entry.disk_version == 0 ? Json() : Json(entry.disk_version);
}

}  // namespace

Json describe(const Tensor& tensor) {
  return {{"name", tensor.name()},
          {"kind", "tensor"},
          {"dtype", to_string(tensor.dtype())},
          {"shape", tensor.shape()},
          {"strides", tensor.stride()},
          {"device", to_string(tensor.device())},
          {"nbytes", tensor.nbytes()},
          {"version", tensor.version()},
          {"atomic", tensor.atomic()},
          {"torn", tensor.torn()}};
}

Json describe(const Bundle& bundle, const Entry& entry,
              const std::vector<std::uint64_t>& versions) {
  Json members = Json::array();
  std::uint64_t bytes = 0;
  for (const auto& [key, tensor] : bundle) {
    members.push_back({{"key", key},
                       {"dtype", to_string(tensor.dtype())},
                       {"shape", tensor.shape()},
                       {"nbytes", tensor.nbytes()},
                       {"version", tensor.version()},
                       {"torn", tensor.torn()}});
    bytes += tensor.nbytes();
  }
  return {{"name", bundle.name()},
          {"kind", "bundle"},
          {"version", bundle.version()},
          {"device", bundle.size() > 0 ? Json(to_string(bundle.begin()->second.device())) : Json()},
          {"nbytes", bytes},
          {"atomic", bundle.atomic()},
          {"keep", entry.keep},
          {"versions", versions},
          {"persist", entry.persist},
          {"disk_version", disk_version_of(entry)},
          {"evictable", entry.evictable},
          {"metadata", bundle.metadata()},
          {"members", std::move(members)}};
}

Json describe(const Channel& channel) {
  Json fields = Json::array();
  for (const MemberSpec& field : channel.fields())
    fields.push_back({{"key", field.key.empty() ? Json() : Json(field.key)},
                      {"dtype", to_string(field.dtype)},
                      {"shape", field.shape}});
  const ChannelStatus status = channel.status();
  return {{"name", channel.name()},
          {"kind", "channel"},
          {"slots", channel.slots()},
          {"overflow", channel.overflow() == Overflow::kBlock ? "block" : "drop_oldest"},
          {"broadcast", channel.broadcast()},
          {"capacity_bytes", channel.capacity() ? Json(*channel.capacity()) : Json()},
          {"pending", status.pending},
          {"filling", status.filling},
          {"held", status.held},
          {"sent", status.sent},
          {"dropped", status.dropped},
          {"closed", status.closed},
          {"senders", status.senders},
          {"subscribers", channel.broadcast() ? Json(status.subscribers) : Json()},
          {"fields", std::move(fields)}};
}

Json describe(const Table& table, const Entry& entry) {
  Json fields = Json::array();
  for (const Field& field : table.fields()) {
    Json shape = field.shape;
    if (field.kind == FieldKind::kVariable) shape.insert(shape.begin(), Json());
    fields.push_back(
        {{"key", field.key},
         {"dtype", field.has_numbers() ? std::string(to_string(field.dtype)) : to_string(field)},
         {"shape", field.has_numbers() ? shape : Json()}});
  }
  return {{"name", table.name()},
          {"kind", "table"},
          {"nbytes", entry.nbytes},
          {"row_count", entry.row_count},
          {"capacity", table.capacity() ? Json(*table.capacity()) : Json()},
          {"appended", table.appended()},
          {"fields", std::move(fields)}};
}

Json describe(const Entry& entry) {
  const bool is_tensor = entry.kind == EntryKind::kTensor;
  const std::string_view dtype = entry.dtype == DType{} ? "unknown" : to_string(entry.dtype);
  return {{"name", entry.name},
          {"kind", to_string(entry.kind)},
          {"nbytes", entry.nbytes},
          {"dtype", is_tensor ? Json(dtype) : Json()},
          {"shape", is_tensor ? Json(entry.shape) : Json()},
          {"member_count", is_tensor ? Json() : Json(entry.member_count)},
          {"row_count", entry.kind == EntryKind::kTable ? Json(entry.row_count) : Json()},
          {"device", entry.device},
          {"lost", entry.lost},
          {"atomic", entry.atomic},
          {"undo_bytes", entry.atomic ? Json(entry.undo_bytes) : Json()},
          {"keep", entry.kind == EntryKind::kBundle ? Json(entry.keep) : Json()},
          {"persist", entry.persist},
          {"disk_version", disk_version_of(entry)},
          {"evictable", entry.evictable},
          {"only_on_disk", entry.only_on_disk}};
}

Json describe(const Status& status) {
  Json gpus = Json::array();
  for (const GpuStatus& gpu : status.gpus)
    gpus.push_back({{"uuid", gpu.uuid},
                    {"name", gpu.name},
                    {"limit_bytes", gpu.limit_bytes},
                    {"used_bytes", gpu.used_bytes}});
  return {{"version", status.version},
          {"pid", status.pid},
          {"limit_bytes", status.limit_bytes},
          {"used_bytes", status.used_bytes},
          {"earlier_bytes", status.earlier_bytes},
          {"unnamed_bytes", status.unnamed_bytes},
          {"deleted_bytes", status.deleted_bytes},
          {"pinned_bytes", status.pinned_bytes},
          {"stranded_bytes", status.stranded_bytes},
          {"pooled_bytes", status.pooled_bytes},
          {"description_bytes", status.description_bytes},
          {"daemon_bytes", status.daemon_bytes},
          {"catalog_bytes", status.catalog_bytes},
          {"shm_free_bytes", status.shm_free_bytes},
          {"shm_others_bytes", status.shm_others_bytes},
          {"data_dir", status.data_dir.empty() ? Json() : Json(status.data_dir)},
          {"disk_bytes", status.disk_bytes},
          {"tensor_count", status.tensor_count},
          {"bundle_count", status.bundle_count},
          {"channel_count", status.channel_count},
          {"table_count", status.table_count},
          {"segment_count", status.segment_count},
          {"gpus", std::move(gpus)},
          {"holders", describe(status.holders)}};
}

Json describe(const std::vector<HeldLock>& locks) {
  Json rows = Json::array();
  for (const HeldLock& lock : locks) {
    rows.push_back({{"lock", lock.key.empty() ? lock.name : lock.name + ":" + lock.key},
                    {"storages", lock.storage_count},
                    {"mode", lock.write ? "write" : "read"},
                    {"held_seconds", lock.held_for.count()},
                    {"holder", lock.holder}});
  }
  return rows;
}

Json describe(const std::vector<Holder>& holders) {
  Json rows = Json::array();
  for (const Holder& each : holders) {
    rows.push_back({{"name", each.name.empty() ? Json() : Json(each.name)},
                    {"state", to_string(each.state)},
                    {"nbytes", each.nbytes},
                    {"by", each.reference_count == 0 ? "mapping" : "references"},
                    {"references", each.reference_count == 0 ? Json() : Json(each.reference_count)},
                    {"holder", each.process.empty() ? Json() : Json(each.process)},
                    {"gone", each.has_gone}});
  }
  return rows;
}

void drop_column_if_usual(Json& table, const char* key, const Json& usual) {
  const auto is_usual = [&](const Json& row) { return row[key].is_null() || row[key] == usual; };
  if (!std::all_of(table.begin(), table.end(), is_usual)) return;
  for (Json& row : table) row.erase(key);
}

void print_json(std::ostream& out, const Json& report) {
  out << report.dump(-1, ' ', false, Json::error_handler_t::replace)
      << '\n';  // A path may not be UTF-8.
}

void print_text(std::ostream& out, const Json& report) {
  if (report.empty()) return;
  if (is_table(report)) return print_table(out, report);
  std::vector<Row> rows;
  for (const auto& field : report.items()) {
    if (!is_table(field.value()) && (field.key() != "holders" || !field.value().empty()))
      rows.push_back({heading(field.key()), cell(field.key(), field.value())});
  }
  print_rows(out, rows);
  for (const Json& value : report) {
    if (is_table(value)) print_table(out << '\n', value);
  }
}

}  // namespace tensord::cli
