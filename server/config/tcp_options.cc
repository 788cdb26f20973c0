#include "server/config/tcp_options.h"

#include <openssl/crypto.h>
#include <openssl/pem.h>
#include <strings.h>

#include <memory>

#include "core/fail.h"

namespace tensord::server {
namespace {

// Null if the text has no such object.
template <typename Object>
std::shared_ptr<Object> parse_pem(const std::string& text,
                                  Object* (*read)(BIO*, Object**, pem_password_cb*, void*),
                                  void (*free)(Object*)) {
  const std::shared_ptr<BIO> input(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())),
                                   BIO_free);
  const auto no_passphrase = [](char*, int, int, void*) { return -1; };
  return {read(input.get(), nullptr, no_passphrase, nullptr), free};
}

std::shared_ptr<X509> parse_certificate(const std::string& text) {
  return parse_pem(text, PEM_read_bio_X509, X509_free);
}
std::shared_ptr<EVP_PKEY> parse_key(const std::string& text) {
  return parse_pem(text, PEM_read_bio_PrivateKey, EVP_PKEY_free);
}

}  // namespace

void TcpOptions::check() const {
  if (token.empty()) fail_invalid("TCP always needs a token; give --token-file");
  if (tls_certificate.empty() != tls_key.empty())
    fail_invalid("TLS needs both --tls-cert and --tls-key");
  if (tls_key.empty() && !endpoint.is_loopback())
    fail_invalid(
        "beyond 127.0.0.1, ::1 and localhost, TCP needs TLS; give --tls-cert and --tls-key");
  if (!tls_key.empty() && X509_check_private_key(parse_certificate(tls_certificate).get(),
                                                 parse_key(tls_key).get()) != 1)
    fail_invalid("--tls-key is not the key of --tls-cert");
}

bool TcpOptions::admits(std::string_view authorization) const {
  constexpr std::string_view kScheme = "Bearer ";
  return authorization.size() == kScheme.size() + token.size() &&
         strncasecmp(authorization.data(), kScheme.data(), kScheme.size()) == 0 &&
         CRYPTO_memcmp(&authorization[kScheme.size()], token.data(), token.size()) == 0;
}

std::string read_certificate(const std::string& path) {
  std::string text = read_small_file(path);
  if (!parse_certificate(text)) fail_invalid(quote(path), " has no certificate in PEM format");
  return text;
}

std::string read_private_key(const std::string& path) {
  std::string text = read_small_file(path);
  if (!parse_key(text))
    fail_invalid(quote(path), " has no private key in PEM format without a passphrase");
  return text;
}

}  // namespace tensord::server
