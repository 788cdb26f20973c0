# The messages are compiled twice, each time with convert.cc and envelope.cc: by protoc for the daemon, and by
# lite/generate.cc for the client library.
set(protos tensord/v1/tensord.proto packed_entry.proto reference.proto rich_status.proto)
list(TRANSFORM protos REPLACE "\\.proto$" ".pb.cc" OUTPUT_VARIABLE messages)

set(checksum checksum.cc)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  list(APPEND checksum checksum_avx2.cc)
  set_source_files_properties(checksum_avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-O2")
endif()

# The arguments after `sources` are those of add_custom_command, which write them into <build>/<target>.
function(tensord_add_proto_library target sources)
  set(out ${CMAKE_CURRENT_BINARY_DIR}/${target})
  list(TRANSFORM sources PREPEND ${out}/)
  list(TRANSFORM sources REPLACE "\\.cc$" ".h" OUTPUT_VARIABLE headers)
  file(MAKE_DIRECTORY ${out}/tensord/v1)
  add_custom_command(OUTPUT ${sources} ${headers} ${ARGN}
    DEPENDS ${protos} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} VERBATIM)
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -w)
  add_library(${target} STATIC ${checksum} convert.cc envelope.cc ${sources})
  target_include_directories(${target} SYSTEM PUBLIC ${out})
  target_link_libraries(${target} PUBLIC tensord_core PRIVATE Private::xxhash)
endfunction()

set(out ${CMAKE_CURRENT_BINARY_DIR}/tensord_proto)
tensord_add_proto_library(tensord_proto "${messages};tensord/v1/tensord.grpc.pb.cc"
  COMMAND ${TENSORD_PROTOC} -I. --cpp_out=${out} --grpc_out=${out}
    --plugin=protoc-gen-grpc=${TENSORD_GRPC_PLUGIN} ${protos})
target_link_libraries(tensord_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)

add_executable(generate_lite lite/generate.cc)
set_target_properties(generate_lite PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(generate_lite PRIVATE -O0)
target_link_libraries(generate_lite PRIVATE protobuf::libprotobuf)

set(out ${CMAKE_CURRENT_BINARY_DIR}/tensord_proto_lite)
tensord_add_proto_library(tensord_proto_lite "${messages}"
  COMMAND ${TENSORD_PROTOC} -I. --descriptor_set_out=${out}/descriptors ${protos}
  COMMAND generate_lite ${out}/descriptors ${out}
  DEPENDS generate_lite)
target_sources(tensord_proto_lite PRIVATE lite/message.cc)
