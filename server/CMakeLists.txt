# The store, which knows nothing of gRPC.
file(GLOB store CONFIGURE_DEPENDS catalog/*.cc disk/*.cc memory/*.cc names/*.cc)
add_library(tensord_server STATIC
  ${store} host/fd_store.cc host/instance.cc host/kept_files.cc host/log.cc state.cc)
target_link_libraries(tensord_server
  PUBLIC tensord_shm tensord_ops tensord_cuda tensord_proto PkgConfig::systemd
  PRIVATE Boost::headers spdlog::spdlog PkgConfig::sqlite)

file(GLOB serving CONFIGURE_DEPENDS config/*.cc rpc/*.cc values/*.cc)
add_executable(tensord
  ${serving} daemon.cc host/admission.cc host/inheritance.cc host/metrics.cc host/socket_server.cc
  host/supervisor.cc host/upkeep.cc main.cc)
target_compile_definitions(tensord PRIVATE TENSORD_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensord PRIVATE
  tensord_server tensord_core CLI11::CLI11 PkgConfig::prometheus PkgConfig::ssl tomlplusplus::tomlplusplus
  gRPC::grpc++_reflection)
if(gRPC_VERSION VERSION_GREATER_EQUAL 1.65)
  target_link_libraries(tensord PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
  set_source_files_properties(rpc/grpc_setup.cc PROPERTIES COMPILE_DEFINITIONS TENSORD_GRPC_IS_RECENT)
endif()
