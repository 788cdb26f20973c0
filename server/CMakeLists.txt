add_library(tensord_server STATIC
  admission.cc allocator.cc budget.cc catalog.cc catalog_reader.cc daemon.cc entry_checks.cc event_log.cc
  fd_store.cc gpu_memory.cc handlers.cc instance.cc pins.cc recovery.cc registry.cc rpc_server.cc
  segment_files.cc segment_table.cc socket_server.cc sqlite.cc store.cc waiters.cc)
target_link_libraries(tensord_server
  PUBLIC tensord_shm tensord_ops tensord_cuda tensord_proto spdlog::spdlog
  PRIVATE Boost::headers SQLite::SQLite3 PkgConfig::systemd ${TENSORD_GRPC_REFLECTION})
target_compile_definitions(tensord_server PUBLIC TENSORD_VERSION="${PROJECT_VERSION}")

add_executable(tensord main.cc)
target_link_libraries(tensord PRIVATE tensord_server tensord_core CLI11::CLI11)
