// The bytes of one connection.
#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "os/file.h"
#include "os/fork.h"

namespace tensord::client {

// The call may or may not have reached the server. Another connection may do better.
struct Disconnected : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A non-blocking socket, in plain text.
class Wire {
 public:
  explicit Wire(Fd socket) noexcept : socket_(std::move(socket)) {}
  virtual ~Wire();

  int fd() const noexcept { return socket_.get(); }

  // Both return how many bytes they moved, which may be none, or throw Disconnected.
  virtual std::size_t send(std::string_view bytes);
  virtual std::size_t receive(std::span<char> into);

  // Whether receive() may have more although the socket has not.
  virtual bool may_have_more() const noexcept { return false; }

 private:
  Fd socket_;
  std::uint32_t generation_ = fork_generation();
};

}  // namespace tensord::client
