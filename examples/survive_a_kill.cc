// A writer is killed halfway through an update. Its lock comes back, and the damage is reported.
#include <sys/wait.h>
#include <tensord/tensord.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

int main() try {
  const tensord::Store store = tensord::temporary();
  const tensord::Tensor state = store.create("state", {4}, tensord::DType::kInt64);

  const pid_t writer = fork();
  if (writer == 0) {
    const tensord::Guard guard = state.write();
    state.span<std::int64_t>()[0] = 1;
    raise(SIGKILL);
  }
  waitpid(writer, nullptr, 0);

  try {
    state.add_(1);
    return 1;
  } catch (const tensord::Error& error) {
    if (error.code() != tensord::ErrorCode::kTorn) throw;
    std::cout << error.what() << '\n';
  }
  state.zero_();  // Overwriting all of it mends it.
  std::cout << "mended: element 0 is now " << state.add_(1)[0].item<std::int64_t>() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "survive_a_kill: " << error.what() << '\n';
  return 1;
}
