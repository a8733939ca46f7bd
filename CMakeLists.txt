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
set(recorder_sources core_module.cc recorder.cc device_clock.cc event_pool.cc cuda_driver.cc)
list(TRANSFORM recorder_sources PREPEND src/cpp/recorder/)
set(torch_sources bindings.cc cursor.cc module_calls.cc backward_pass.cc)
list(TRANSFORM torch_sources PREPEND src/cpp/torch/)
pybind11_add_module(_core ${recorder_sources} ${torch_sources})
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _core DESTINATION layerclock)

# What receives the markers of a Concrete circuit. It needs nothing of Concrete to build.
add_library(fhe_markers MODULE src/cpp/concrete/fhe_markers.cc)
install(TARGETS fhe_markers DESTINATION layerclock)

option(LAYERCLOCK_TENSORFLOW "Build the TensorFlow op" ON)

# With these, the op, the node observer and JAX's handlers can be compiled for the user's release.
set(op_sources tensorflow/marker_op.cc tensorflow/compiler_hook.cc
               xla/xla_handler.cc xla/xla_handler.h recorder/recorder_api.h)
foreach(source IN LISTS op_sources ITEMS torch/node_observer.cc torch/node_observer.h torch/op_observer.cc
                                          xla/jax_handlers.cc)
  get_filename_component(folder "${source}" DIRECTORY)
  install(FILES "src/cpp/${source}" DESTINATION "layerclock/_op_sources/${folder}")
endforeach()
list(TRANSFORM op_sources PREPEND src/cpp/)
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
set(recipe "${PROJECT_SOURCE_DIR}/src/layerclock/_frameworks/tensorflow/op/op_recipe.py")
set(op_files "${CMAKE_BINARY_DIR}/libmarker_op.so" "${CMAKE_BINARY_DIR}/marker_op.json")
add_custom_command(
  OUTPUT ${op_files}
  COMMAND "${Python_EXECUTABLE}" "${recipe}" "${PROJECT_SOURCE_DIR}/src/cpp" "${CMAKE_BINARY_DIR}"
          "${CMAKE_CXX_COMPILER}"
  DEPENDS "${recipe}" ${op_sources}
  VERBATIM)
add_custom_target(marker_op ALL DEPENDS ${op_files})
install(FILES ${op_files} DESTINATION layerclock)
