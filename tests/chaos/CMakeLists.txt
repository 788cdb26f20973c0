add_executable(chaos appender.cc broadcaster.cc main.cc workers.cc)
target_link_libraries(chaos PRIVATE tensord_test_processes)
target_compile_definitions(chaos PRIVATE TENSORD_CHAOS_WORKERS="${CMAKE_CURRENT_SOURCE_DIR}/workers.py")

if(TENSORD_SANITIZE)
  add_test(NAME Chaos COMMAND chaos --kills 1000000 --seconds 15)
  return()
endif()
add_test(NAME Chaos COMMAND chaos --kills 1000000 --seconds 50 --python "$<$<BOOL:${TENSORD_BUILD_PYTHON}>:${Python_EXECUTABLE}>")
set_tests_properties(Chaos PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;PYTHONDONTWRITEBYTECODE=1")

# Each passes if the chaos test makes one of these complaints. It takes a few seconds.
function(tensord_plant name complaints)
  add_test(NAME Chaos.Finds.${name} COMMAND chaos --kills 1000000 --seconds 50 ${ARGN})
  set_tests_properties(Chaos.Finds.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${complaints}"
    ENVIRONMENT "LD_PRELOAD=$<TARGET_FILE:planted_faults>;TENSORD_TEST_PLANT=${name}")
endfunction()

add_library(planted_faults MODULE planted_faults.cc)
add_dependencies(chaos planted_faults)
tensord_plant(TheLivingLookDead "got in|lost its lock|not reported|message (changed|came|was)|lost a message")
tensord_plant(MappedMemoryLooksUnused "changed|not whole|not zeros|freed|before its data")
tensord_plant(AStopLooksOrdinary "a torn tensor was not reported")
tensord_plant(AWriteIsOutsideItsGuard "a transfer was half made")
tensord_plant(ABatchGoesOneByOne "only some names of a batch")
tensord_plant(AnAppendGoesRowByRow "only some rows of an append")
tensord_plant(ASubscriberComesAndGoes "a subscriber lost a message")
tensord_plant(TwoAddressesShowOnePage "bytes changed hands")
tensord_plant(AHoleFreesNothing "small tensors are leaked" --seconds 0 --hang-seconds 10)
