find_package(benchmark CONFIG REQUIRED)
find_package(iceoryx_posh CONFIG REQUIRED)

add_executable(tensord_benchmarks
  accessor.cc allocation.cc channels.cc control.cc figures.cc locks.cc main.cc ops.cc plain_loop.cc pull.cc
  stock_client.cc)
target_link_libraries(tensord_benchmarks PRIVATE
  tensord_test_processes tensord_core tensord_proto tensord_shm benchmark::benchmark Boost::headers)

add_executable(iceoryx_side iceoryx_side.cc)
target_link_libraries(iceoryx_side PRIVATE iceoryx_posh::iceoryx_posh)
foreach(peer bare_read bare_stream)
  add_executable(${peer} ${peer}.cc)
  target_link_libraries(${peer} PRIVATE tensord_proto)
endforeach()
add_dependencies(tensord_benchmarks bare_read bare_stream iceoryx_side)
