#include "server/catalog/sqlite.h"

#include <sqlite3.h>

#include "core/fail.h"

namespace tensord::server::sqlite {

Database::Database(const std::string& path, Use use)
    : path_(path), handle_(nullptr, sqlite3_close) {
  sqlite3* handle = nullptr;
  const int result =
      sqlite3_open_v2(path.c_str(), &handle,
                      SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX, nullptr);
  handle_.reset(handle);
  check(result);
  if (use == kLeaveAlone) leave_files_on_close();
  execute("PRAGMA locking_mode = EXCLUSIVE");
}

std::uint64_t Database::query_integer(const char* sql) {
  Statement query(*this, sql);
  if (!query.next_row())
    throw Damaged(ErrorCode::kUnavailable, str_cat("there is no row for ", sql));
  return query.integer(0);
}

void Database::execute(const char* statements) {
  check(sqlite3_exec(handle_.get(), statements, nullptr, nullptr, nullptr));
}

bool Database::in_transaction() const noexcept {
  return sqlite3_get_autocommit(handle_.get()) == 0;
}

void Database::leave_files_on_close() {
  sqlite3_db_config(handle_.get(), SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
}

void Database::check(int result) const {
  if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) return;
  if (result == SQLITE_CORRUPT || result == SQLITE_NOTADB || result == SQLITE_ERROR)
    throw Damaged(
        ErrorCode::kUnavailable,
        str_cat("the catalog ", path_, " is damaged: ", quote(sqlite3_errmsg(handle_.get()))));
  const bool full = result == SQLITE_FULL || result == SQLITE_NOMEM;
  fail(full ? ErrorCode::kOutOfMemory : ErrorCode::kUnavailable, "the catalog ", path_,
       " failed: ", sqlite3_errmsg(handle_.get()));
}

Statement::Statement(Database& database, const char* sql)
    : database_(database), handle_(nullptr, sqlite3_finalize) {
  sqlite3_stmt* handle = nullptr;
  database.check(sqlite3_prepare_v2(database.handle_.get(), sql, -1, &handle, nullptr));
  handle_.reset(handle);
}

bool Statement::next_row() {
  if (sqlite3_step(handle_.get()) == SQLITE_ROW) return true;
  database_.check(sqlite3_reset(handle_.get()));  // Repeats the step's error.
  return false;
}

std::uint64_t Statement::integer(int column) const {
  return static_cast<std::uint64_t>(sqlite3_column_int64(handle_.get(), column));
}

std::string Statement::bytes(int column) const {
  const auto* const data = static_cast<const char*>(sqlite3_column_blob(handle_.get(), column));
  if (data == nullptr) return {};
  return {data, static_cast<std::size_t>(sqlite3_column_bytes(handle_.get(), column))};
}

void Statement::bind(int index, std::uint64_t value) {
  database_.check(sqlite3_bind_int64(handle_.get(), index, static_cast<sqlite3_int64>(value)));
}

void Statement::bind(int index, std::string_view value) {
  // A null destructor is SQLITE_STATIC: run() outlives the step.
  database_.check(sqlite3_bind_blob64(handle_.get(), index, value.data(), value.size(), nullptr));
}

}  // namespace tensord::server::sqlite
