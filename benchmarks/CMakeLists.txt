find_package(benchmark CONFIG REQUIRED)
find_package(iceoryx_posh CONFIG REQUIRED)

add_executable(tensord_benchmarks
  allocation.cc channels.cc control.cc figures.cc locks.cc main.cc ops.cc plain_loop.cc pull.cc)
target_link_libraries(tensord_benchmarks PRIVATE
  tensord_test_processes tensord_core tensord_shm benchmark::benchmark Boost::headers)

add_executable(iceoryx_side iceoryx_side.cc)
target_link_libraries(iceoryx_side PRIVATE iceoryx_posh::iceoryx_posh)
add_executable(bare_stream bare_stream.cc)
target_link_libraries(bare_stream PRIVATE tensord_proto)
add_dependencies(tensord_benchmarks bare_stream iceoryx_side)
