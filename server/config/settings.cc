#include "server/config/settings.h"

#include <grp.h>

#include <filesystem>

#include "core/fail.h"
#include "core/parse_number.h"

namespace tensord::server {
namespace {

std::size_t parse_count(const std::string& text, std::size_t least = 4,
                        std::size_t most = 1'000'000'000) {
  const auto count = parse_number<std::size_t>(text);
  if (!count || *count < least || *count > most)
    fail_invalid(quote(text), " is not a whole number from ", least, " to ", most);
  return *count;
}

// A small number without a unit was surely meant to have one.
std::uint64_t parse_limit(const std::string& text) {
  constexpr std::uint64_t kLeast = 16 << 10;  // No segment is as small.
  const std::uint64_t bytes = parse_bytes(text);
  const bool has_unit = text.find_first_not_of("0123456789. ") != std::string::npos;
  if (bytes < (has_unit ? kLeast : 1 << 20)) {
    fail_invalid(quote(text), " is only ", format_bytes(bytes),
                 "; write a size with its unit, such as \"512MiB\" or \"8GiB\"");
  }
  return bytes;
}

gid_t parse_group(const std::string& name) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there are no threads yet
  if (const group* const known = getgrnam(name.c_str())) return known->gr_gid;
  const auto number = parse_number<gid_t>(name);
  if (!number || *number == static_cast<gid_t>(-1)) fail_invalid("there is no group ", quote(name));
  return *number;
}

std::string parse_folder(const std::string& text) {
  if (text.empty()) fail_invalid("it is empty; give a folder");
  const std::filesystem::path folder = std::filesystem::absolute(text);
  std::error_code unknown;
  if (exists(folder, unknown) && !is_directory(folder, unknown))
    fail_invalid(quote(text), " is not a folder");
  return folder.has_filename() ? folder : folder.parent_path();
}

std::string parse_log_level(const std::string& text) {
  if (text != "debug" && text != "info" && text != "warning" && text != "error")
    fail_invalid(quote(text), " is not debug, info, warning or error");
  return text;
}

}  // namespace

void Settings::finish() {
  if (listen) {
    tcp.endpoint = *listen;
    with_context("cannot listen on " + listen->to_string(), [this] { tcp.check(); });
    if (daemon.metrics && listen->port != 0 && daemon.metrics->to_string() == listen->to_string())
      fail_invalid("--listen and --metrics both have ", listen->to_string(), "; each needs a port");
    daemon.tcp = tcp;
  } else if (!tcp.token.empty() || !tcp.tls_certificate.empty() || !tcp.tls_key.empty()) {
    fail_invalid("--token-file, --tls-cert and --tls-key guard only TCP, so they need --listen");
  }
}

const std::vector<Setting>& all_settings() {
  using enum Setting::Type;
  using S = Settings&;
  using V = const std::string&;
  constexpr Limits kDefaults;
  static const std::vector<Setting> settings = {
      {"socket", kPath, "PATH", "Options",
       "Where to listen. Default: $TENSORD_SOCKET, else /run/tensord/tensord.sock\nif that folder "
       "exists, else /tmp/tensord-UID/tensord.sock",
       [](S s, V v) { s.socket = v; }},
      {"memory-limit", kTextOrInteger, "SIZE", "Options",
       "The most memory to hand out, such as 8GiB. Default: three quarters of\nthe least of "
       "/dev/shm, the cgroup's limit and RAM",
       [](S s, V v) { s.daemon.memory_limit = parse_limit(v); }},
      {"data-dir", kPath, "FOLDER", "Options",
       "Where bundles with persist are written. Default: $STATE_DIRECTORY, or\nfor this user's own "
       "daemon ~/.local/state/tensord/HOSTNAME",
       [](S s, V v) { s.daemon.data.path = parse_folder(v); }},
      {"group", kTextOrInteger, "NAME", "Options", "Also admit this group. Default: only this user",
       [](S s, V v) { s.group = parse_group(v); }},
      {"log-level", kText, "LEVEL", "Options", "debug, info, warning or error. Default: info",
       [](S s, V v) { s.log_level = parse_log_level(v); }},

      {"listen", kText, "HOST:PORT", "Network",
       "Also serve gRPC over TCP. It needs a token, and TLS beyond loopback",
       [](S s, V v) { s.listen = Endpoint::parse(v); }},
      {"token-file", kPath, "FILE", "Network", "The secret that every call over TCP must bring",
       [](S s, V v) { s.tcp.token = read_token(v); }},
      {"tls-cert", kPath, "FILE", "Network", "The certificate chain, in PEM format",
       [](S s, V v) { s.tcp.tls_certificate = read_certificate(v); }},
      {"tls-key", kPath, "FILE", "Network", "Its private key",
       [](S s, V v) { s.tcp.tls_key = read_private_key(v); }},
      {"metrics", kText, "HOST:PORT", "Network", "Serve Prometheus metrics at /metrics, to anyone",
       [](S s, V v) { s.daemon.metrics = Endpoint::parse(v); }},

      {"cuda-memory-limit", kTextOrInteger, "SIZE", "CUDA",
       "The most to hand out on each GPU. Default: three quarters of it",
       [](S s, V v) { s.daemon.gpu.limit_bytes = parse_limit(v); }},
      {"cuda-sharing", kText, "vmm|ipc", "CUDA",
       "For tensors that do not say. Default: vmm where the GPU has it",
       [](S s, V v) { s.daemon.gpu.sharing = parse_cuda_sharing(v); }},
      {"cuda-grace-ms", kInteger, "N", "CUDA",
       "How long a dead client's kernels are presumed to run on. Default: 100",
       [](S s, V v) { s.daemon.gpu.grace = std::chrono::milliseconds(parse_count(v, 0, 60'000)); }},
      {"cuda-allow-mps", kSwitch, "", "CUDA",
       "Use GPUs under MPS, where a killed client can corrupt the others",
       [](S s, V v) { s.daemon.gpu.allow_mps = v == "true"; }},

      {"max-names", kInteger, "N", "Limits",
       str_cat("Tensors, bundles and channels. Default: ", kDefaults.names),
       [](S s, V v) { s.daemon.limits.names = parse_count(v); }},
      {"max-waiting-calls", kInteger, "N", "Limits",
       str_cat("Calls that wait for a name, and watches. Default: ", kDefaults.waiting_calls),
       [](S s, V v) { s.daemon.limits.waiting_calls = parse_count(v); }},
      {"max-data-calls", kInteger, "N", "Limits",
       str_cat("Calls on values and locks. Default: ", kDefaults.data_calls),
       [](S s, V v) { s.daemon.limits.data_calls = parse_count(v); }},
      {"max-connections", kInteger, "N", "Limits",
       str_cat("On both Unix sockets together. Default: ", kDefaults.connections),
       [](S s, V v) { s.daemon.limits.connections = parse_count(v); }},
      {"max-tcp-connections", kInteger, "N", "Limits",
       str_cat("Besides those. Default: ", kDefaults.tcp_connections),
       [](S s, V v) { s.daemon.limits.tcp_connections = parse_count(v); }},
  };
  return settings;
}

}  // namespace tensord::server
