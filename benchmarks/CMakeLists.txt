find_package(benchmark CONFIG REQUIRED)

add_executable(tensord_benchmarks allocation.cc control.cc locks.cc main.cc ops.cc plain_loop.cc)
target_link_libraries(tensord_benchmarks PRIVATE tensord_test_processes benchmark::benchmark Boost::headers)
