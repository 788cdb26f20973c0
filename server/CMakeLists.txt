# The store, which knows nothing of gRPC.
add_library(tensord_server STATIC
  catalog/catalog.cc catalog/catalog_reader.cc catalog/entry_checks.cc catalog/recovery.cc catalog/sqlite.cc
  host/fd_store.cc host/instance.cc host/log.cc memory/allocator.cc memory/budget.cc memory/gpu_memory.cc
  memory/reclaimer.cc memory/segment_files.cc memory/segment_table.cc names/binding.cc names/event_log.cc
  names/pins.cc names/registry.cc names/waiters.cc state.cc)
target_link_libraries(tensord_server
  PUBLIC tensord_shm tensord_ops tensord_cuda tensord_proto PkgConfig::systemd
  PRIVATE Boost::headers spdlog::spdlog SQLite::SQLite3)

add_executable(tensord
  config/config_file.cc config/settings.cc config/tcp_options.cc daemon.cc host/admission.cc host/metrics.cc
  host/socket_server.cc host/supervisor.cc main.cc rpc/apply_handler.cc rpc/name_handlers.cc rpc/rpc_server.cc
  rpc/rpc_service.cc rpc/value_handlers.cc values/attachments.cc values/data_call.cc values/fault_guard.cc
  values/held_locks.cc values/lock_calls.cc values/lock_survey.cc values/value_calls.cc
  values/value_stream.cc)
target_compile_definitions(tensord PRIVATE TENSORD_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensord PRIVATE
  tensord_server tensord_core CLI11::CLI11 OpenSSL::Crypto PkgConfig::prometheus PkgConfig::toml
  ${TENSORD_GRPC_REFLECTION})
