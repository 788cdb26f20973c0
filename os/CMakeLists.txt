add_library(tensord_os STATIC
  atomic_file.cc deadline.cc denial.cc file.cc file_lock.cc fork.cc fork_gate.cc futex.cc mapping.cc program.cc
  random.cc socket.cc socket_choice.cc tcp.cc thread.cc)
target_link_libraries(tensord_os PUBLIC tensord_core)
