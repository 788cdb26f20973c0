// What tensorctl's commands do, once the command line has been read.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tensord::cli {

// Every option of every command. Each command reads those that it declares.
struct Invocation {
  std::string socket;
  bool json = false;

  std::string name;
  std::string file;
  std::string format;
  std::vector<std::string> skip;
  std::string op;
  std::vector<std::string> words;
  std::vector<std::string> prefixes;
  std::string shape;
  std::string slice;
  std::string dtype;
  std::string device = "cpu";
  std::string cuda_sharing;
  std::string fill = "0";
  std::string undo_bytes;
  std::string from;
  std::string token_file;
  std::string tls_ca;
  std::optional<std::string> version;
  std::optional<std::string> timeout;
  std::optional<std::string> keep;
  std::optional<bool> persist;
  std::optional<bool> evictable;
  bool atomic = false;
  bool follow = false;
  bool once = false;
  bool quiet = false;
  bool exist_ok = false;
  bool allow_torn = false;
  bool purge = false;
};

void run_ls(const Invocation& call);
void run_info(const Invocation& call);
void run_cat(const Invocation& call);
void run_create(const Invocation& call);
void run_op(const Invocation& call);
void run_load(const Invocation& call);
void run_pull(const Invocation& call);
void run_save(const Invocation& call);
void run_versions(const Invocation& call);
void run_rollback(const Invocation& call);
void run_flush(const Invocation& call);
void run_watch(const Invocation& call);
void run_rm(const Invocation& call);
void run_status(const Invocation& call);
void run_holders(const Invocation& call);
void run_shutdown(const Invocation& call);

// One line on the standard error.
void print_error(const std::string& message);

}  // namespace tensord::cli
