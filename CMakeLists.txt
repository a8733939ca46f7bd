cmake_minimum_required(VERSION 3.18...4.1)
project(${SKBUILD_PROJECT_NAME} VERSION ${SKBUILD_PROJECT_VERSION} LANGUAGES CXX)

if(WIN32)
  message(FATAL_ERROR "layerclock does not run on Windows. Install it under WSL.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# The recorder and its Python module. They need no framework, and no part of CUDA to build.
pybind11_add_module(_core src/cpp/core_module.cc src/cpp/recorder.cc src/cpp/device_clock.cc
                    src/cpp/event_pool.cc src/cpp/cuda_driver.cc)
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _core DESTINATION layerclock)

# What receives the markers of a Concrete circuit. It needs nothing of Concrete to build.
add_library(fhe_markers MODULE src/cpp/fhe_markers.cc)
install(TARGETS fhe_markers DESTINATION layerclock)

option(LAYERCLOCK_TENSORFLOW "Build the TensorFlow op" ON)

# With these, the op can be compiled later for whichever TensorFlow the user runs.
set(op_sources src/cpp/marker_op.cc src/cpp/xla_handler.cc src/cpp/xla_handler.h
               src/cpp/recorder_api.h)
install(FILES ${op_sources} DESTINATION layerclock/_op_sources)
if(NOT LAYERCLOCK_TENSORFLOW OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()

# The op for the TensorFlow in the build environment, with a record of which that is.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; exit(not u.find_spec('tensorflow'))"
  RESULT_VARIABLE no_tensorflow)
if(no_tensorflow)
  message(STATUS "There is no TensorFlow here, so the marker op is left to its first use.")
  return()
endif()
set(recipe "${PROJECT_SOURCE_DIR}/src/layerclock/_tensorflow/op_recipe.py")
set(op_files "${CMAKE_BINARY_DIR}/libmarker_op.so" "${CMAKE_BINARY_DIR}/marker_op.json")
add_custom_command(
  OUTPUT ${op_files}
  COMMAND "${Python_EXECUTABLE}" "${recipe}" "${PROJECT_SOURCE_DIR}/src/cpp" "${CMAKE_BINARY_DIR}"
          "${CMAKE_CXX_COMPILER}"
  DEPENDS "${recipe}" ${op_sources}
  VERBATIM)
add_custom_target(marker_op ALL DEPENDS ${op_files})
install(FILES ${op_files} DESTINATION layerclock)
