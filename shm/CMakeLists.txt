add_library(tensord_shm STATIC
  census.cc file_lock.cc futex.cc hold.cc liveness.cc lock_set.cc mapping.cc ring.cc ring_format.cc
  segment.cc slot_lock.cc socket.cc tcp.cc wait_line.cc)
target_link_libraries(tensord_shm PUBLIC tensord_core)
# One translation unit, so that an uncontended lock is one function.
set_target_properties(tensord_shm PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(hold.cc lock_set.cc slot_lock.cc PROPERTIES UNITY_GROUP lock)
target_compile_options(tensord_shm PRIVATE -fno-plt)
