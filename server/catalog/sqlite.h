// As much of SQLite as the catalog needs, with RAII and our errors. Not thread-safe.
#pragma once

#include <tensord/error.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

struct sqlite3;
struct sqlite3_stmt;

namespace tensord::server::sqlite {

// The file is at fault.
struct Damaged : Error {
  using Error::Error;
};

class Database;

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

class Database {
 public:
  enum Use { kChange, kLeaveAlone };

  explicit Database(const std::string& path, Use use = kChange);
  Database(const Database&) = delete;
  Database& operator=(const Database&) = delete;
  ~Database() = default;

  // `sql` is a literal, which is compiled only once.
  template <typename... Values>
  void run(const char* sql, const Values&... values) {
    statements_.try_emplace(sql, *this, sql).first->second.run(values...);
  }

  std::uint64_t query_integer(const char* sql);
  void execute(const char* statements);
  bool in_transaction() const noexcept;

  // Closing otherwise moves the log into the file, and removes whatever has the log's name.
  void leave_files_on_close();

 private:
  friend class Statement;
  void check(int result) const;

  std::string path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
  std::unordered_map<const char*, Statement> statements_;
};

}  // namespace tensord::server::sqlite
