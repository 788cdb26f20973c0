# The store, which knows nothing of gRPC.
add_library(tensord_server STATIC
  allocator.cc budget.cc catalog.cc catalog_reader.cc entry_checks.cc event_log.cc fd_store.cc
  gpu_memory.cc instance.cc pins.cc recovery.cc registry.cc segment_files.cc segment_table.cc sqlite.cc
  store.cc waiters.cc)
target_link_libraries(tensord_server
  PUBLIC tensord_shm tensord_ops tensord_cuda tensord_proto spdlog::spdlog PkgConfig::systemd
  PRIVATE Boost::headers SQLite::SQLite3)

add_executable(tensord
  admission.cc apply_handler.cc attachments.cc config_file.cc daemon.cc data_call.cc fault_guard.cc
  held_locks.cc lock_handlers.cc lock_survey.cc main.cc metrics.cc name_handlers.cc read_handlers.cc
  rpc_server.cc rpc_service.cc settings.cc socket_server.cc supervisor.cc tcp_options.cc value_stream.cc
  write_handlers.cc)
target_compile_definitions(tensord PRIVATE TENSORD_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensord PRIVATE
  tensord_server tensord_core CLI11::CLI11 OpenSSL::Crypto PkgConfig::prometheus PkgConfig::toml
  ${TENSORD_GRPC_REFLECTION})
