set(environment
  PYTHONPATH=${PROJECT_BINARY_DIR}/python
  CUDA_VISIBLE_DEVICES=-1
  HF_HUB_OFFLINE=1
  TENSORD_TEST_PROGRAMS=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

function(tensord_add_python_test name)
  add_test(NAME python.${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(python.${name} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 1200)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
foreach(file ${suites})
  string(REGEX REPLACE "^test_(.*)\\.py$" "\\1" suite ${file})
  tensord_add_python_test(${suite} ${Python_EXECUTABLE} -m pytest -q tests/python/${file})
endforeach()

foreach(example feed_training hogwild parameter_server replay_buffer serve_model shared_dataset train_embeddings)
  tensord_add_python_test(example.${example} ${Python_EXECUTABLE} examples/python/${example}.py)
endforeach()
tensord_add_python_test(example.read_frames ${Python_EXECUTABLE} examples/python/read_frames.py $<TARGET_FILE:send_frames>)
tensord_add_python_test(example.libtorch ${Python_EXECUTABLE} examples/libtorch/train.py $<TARGET_FILE:serve_module>)
tensord_add_python_test(example.resume_training ${Python_EXECUTABLE} examples/python/resume_training.py $<TARGET_FILE:tensord>)

foreach(way source git)
  tensord_add_python_test(install.${way} tests/python/install_test.sh ${way})
endforeach()
tensord_add_python_test(symbols tests/deploy/symbols_test.sh "^$" $<TARGET_FILE:_native>)
