find_package(benchmark CONFIG REQUIRED)
find_package(iceoryx_posh CONFIG REQUIRED)

add_executable(tensord_benchmarks
  allocation.cc channels.cc control.cc figures.cc locks.cc main.cc ops.cc plain_loop.cc)
target_link_libraries(tensord_benchmarks PRIVATE
  tensord_test_processes benchmark::benchmark Boost::headers)

add_executable(iceoryx_side iceoryx_side.cc)
target_link_libraries(iceoryx_side PRIVATE iceoryx_posh::iceoryx_posh)
add_dependencies(tensord_benchmarks iceoryx_side)
