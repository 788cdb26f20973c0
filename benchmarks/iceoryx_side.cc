// One side of a round trip through iceoryx, made as its own latency benchmark makes one: with
// untyped ports that loan, publish and poll. The leader prints the seconds that one takes.
//
//   iceoryx_side leader|echo
#include <iceoryx_posh/popo/untyped_publisher.hpp>
#include <iceoryx_posh/popo/untyped_subscriber.hpp>
#include <iceoryx_posh/runtime/posh_runtime.hpp>
#include <iostream>
#include <thread>

namespace {

constexpr int kRoundTrips = 50'000;

class Ports {
 public:
  Ports(const char* out, const char* in) : publisher_(topic(out)), subscriber_(topic(in)) {
    while (!publisher_.hasSubscribers() ||
           subscriber_.getSubscriptionState() != iox::SubscribeState::SUBSCRIBED)
      std::this_thread::yield();
  }

  void send() { publisher_.publish(publisher_.loan(4096).value()); }

  void receive() {
    while (true) {
      if (const auto taken = subscriber_.take(); !taken.has_error())
        return subscriber_.release(taken.value());
    }
  }

 private:
  static iox::capro::ServiceDescription topic(const std::string& name) {
    return {"tensord", "benchmark", {iox::cxx::TruncateToCapacity, name}};
  }

  iox::popo::UntypedPublisher publisher_;
  iox::popo::UntypedSubscriber subscriber_;
};

}  // namespace

int main(int argc, char** argv) {
  using Clock = std::chrono::steady_clock;
  const std::string role = argc == 2 ? argv[1] : "echo";
  const bool leads = role == "leader";
  iox::log::LogManager::GetLogManager().SetDefaultLogLevel(iox::log::LogLevel::kOff,
                                                           iox::log::LogLevelOutput::kHideLogLevel);
  iox::runtime::PoshRuntime::initRuntime({iox::cxx::TruncateToCapacity, "tensord-" + role});
  Ports ports(leads ? "ping" : "pong", leads ? "pong" : "ping");
  Clock::time_point start;
  for (int trip = 0; trip <= kRoundTrips; ++trip) {
    if (trip == 1) start = Clock::now();
    if (leads) ports.send();
    ports.receive();
    if (!leads) ports.send();
  }
  if (leads) std::cout << std::chrono::duration<double>(Clock::now() - start).count() / kRoundTrips;
}
