# One translation unit, so that an uncontended lock is one function.
set(lock lock/guard_state.cc lock/lock_set.cc lock/reader_record.cc lock/storage_lock.cc)
add_library(tensord_shm STATIC
  ${lock} channel/audience.cc channel/ring.cc channel/ring_format.cc channel/senders.cc
  channel/subscriber.cc liveness.cc lock/census.cc lock/lock_wait.cc
  lock/lockable.cc lock/wait_line.cc lock/write_scope.cc segment.cc table/table_data.cc
  table/table_format.cc undo/savepoint.cc undo/saver.cc undo/undo_log.cc)
target_link_libraries(tensord_shm PUBLIC tensord_ops)
set_target_properties(tensord_shm PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${lock} PROPERTIES UNITY_GROUP lock)
target_compile_options(tensord_shm PRIVATE -fno-plt)
