// As much of SQLite as the catalog needs, with RAII and our errors. Not thread-safe.
#pragma once

#include <tensord/error.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct sqlite3;
struct sqlite3_stmt;

namespace tensord::server::sqlite {

// The file is at fault.
struct Damaged : Error {
  using Error::Error;
};

class Database {
 public:
  enum Use { kChange, kLeaveAlone };

  explicit Database(const std::string& path, Use use = kChange);

  std::uint64_t query_integer(const char* sql);
  void execute(const char* statements);
  bool in_transaction() const noexcept;

 private:
  friend class Statement;
  void check(int result) const;

  std::string path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
};

// Integers are stored as their 64 bits, and all text as blobs.
class Statement {
 public:
  Statement(Database& database, const char* sql);

  template <typename... Values>
  void run(const Values&... values) {
    int index = 0;
    (bind(++index, values), ...);
    while (next_row()) {
    }
  }

  // After the last row, the statement can be run again.
  bool next_row();
  std::uint64_t integer(int column) const;
  std::string bytes(int column) const;

 private:
  void bind(int index, std::uint64_t value);
  void bind(int index, std::string_view value);

  Database& database_;
  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> handle_;
};

}  // namespace tensord::server::sqlite
